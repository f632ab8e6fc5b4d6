#pragma once

#include "state/assemble.h"
#include "state/optimizer_tree.h"

namespace reshard {

/// Gives each parameter of `checkpoint` its slots. State for which the model has no weight becomes
/// a parameter of its own.
void attach_optimizer(Checkpoint& checkpoint, SavedOptimizer saved, PartsToRead::Order order);

}  // namespace reshard
