// Without ZeRO the optimizer is in the model file, and numbers its parameters.
#pragma once

#include "formats/deepspeed/files.h"

namespace reshard::deepspeed {

void add_stage0_optimizer(const TagFolder& tag, const PartsToRead& wanted, Checkpoint& checkpoint);

}  // namespace reshard::deepspeed
