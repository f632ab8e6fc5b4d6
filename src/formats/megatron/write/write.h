// Both take a model with Megatron's names, and write a run folder with one iteration.
#pragma once

#include "formats/driver.h"

namespace reshard {

WritePlan write_megatron_torch(const Checkpoint& checkpoint, const WriteOptions& options);
WritePlan write_megatron_dist(const Checkpoint& checkpoint, const WriteOptions& options);

}  // namespace reshard
