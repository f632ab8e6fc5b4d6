// How the tensor-parallel ranks of a DeepSpeed run cut each tensor.
#pragma once

#include "core/checkpoint.h"

namespace reshard::deepspeed {

/// Makes partition rules from universal_checkpoint_info, or else from the names of Megatron's
/// modules. `parameters` may be those of the whole model or of one tensor rank.
std::vector<Rule> join_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters);

}  // namespace reshard::deepspeed
