// Holds a model's tensors against the table of blocks.
#pragma once

#include "models/blocks/architecture.h"

namespace reshard {

/// Takes parameters under the common names, and adds to `model` the features and sizes that they
/// show. Throws one error that lists each tensor that is missing, unknown or of the wrong shape.
void check_shapes(std::span<const Parameter> parameters, Architecture& model);

}  // namespace reshard
