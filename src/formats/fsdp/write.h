// What accelerate's save_state and the Trainer write, for FSDP1 and FSDP2 alike.
#pragma once

#include "formats/driver.h"

namespace reshard {

WritePlan write_fsdp_sharded(const Checkpoint& checkpoint, const WriteOptions& options);
WritePlan write_fsdp_full(const Checkpoint& checkpoint, const WriteOptions& options);

}  // namespace reshard
