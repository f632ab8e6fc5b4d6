#pragma once

#include "models/assemble.h"
#include "models/optimizer_tree.h"

namespace reshard {

/// Gives each parameter of `checkpoint` its slots. State for which the model has no weight becomes
/// a parameter of its own.
void attach_optimizer(Checkpoint& checkpoint, SavedOptimizer saved, Wanted::Order order);

}  // namespace reshard
