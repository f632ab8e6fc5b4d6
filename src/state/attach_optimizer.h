#pragma once

#include "state/assemble.h"
#include "state/optimizer_tree.h"

namespace reshard {

/// Gives each parameter of `checkpoint` its optimizer state. State for which the model has no
/// weight becomes a parameter of its own. State that is keyed by position gets the weights' names
/// only if the master weights, the shapes or `order` determine them.
void attach_optimizer(Checkpoint& checkpoint, SavedOptimizer saved, PartsToRead::Order order);

}  // namespace reshard
