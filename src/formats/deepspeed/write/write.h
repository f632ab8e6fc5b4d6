#pragma once

#include "formats/driver.h"

namespace reshard {

/// A folder with `latest` and one tag, which an unchanged job loads with load_checkpoint.
WritePlan write_deepspeed(const Checkpoint& checkpoint, const WriteOptions& options);

}  // namespace reshard
