// optimizer.state_dict() keeps state by position, and nothing forces the positions to follow the
// model. Moments given to the wrong weight of the same shape would load without an error.
#pragma once

#include "state/assemble.h"
#include "state/optimizer_tree.h"

namespace reshard {

/// Replaces the positions with the names of the model's weights, if the master weights, the shapes
/// or `order` determine those. Otherwise the positions stay.
void name_positions(SavedOptimizer& saved, const Checkpoint& model, PartsToRead::Order order);

}  // namespace reshard
