// What accelerate's save_state and the Trainer write, for FSDP1 and FSDP2 alike.
#pragma once

#include "formats/format.h"

namespace reshard {

Export write_fsdp_sharded(const Checkpoint& checkpoint, const WriteOptions& options);
Export write_fsdp_full(const Checkpoint& checkpoint, const WriteOptions& options);

}  // namespace reshard
