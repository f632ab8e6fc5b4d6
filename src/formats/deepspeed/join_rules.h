// How the tensor-parallel ranks of a DeepSpeed run cut each tensor.
#pragma once

#include "core/checkpoint.h"

namespace reshard::deepspeed {

/// From universal_checkpoint_info if the model file has it, or else by the names of Megatron's
/// modules. `parameters` may be one tensor rank's.
std::vector<Rule> join_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters);

}  // namespace reshard::deepspeed
