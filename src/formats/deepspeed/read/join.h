// Undoes model parallelism.
#pragma once

#include "core/checkpoint.h"

namespace reshard::deepspeed {

/// Gives `whole`, which has the first rank's templates, the parameters and the groups of `ranks`.
void join_model_ranks(std::span<const Checkpoint> ranks, int64_t tensor_ranks, Checkpoint& whole);

}  // namespace reshard::deepspeed
