// Finds the step at which a checkpoint was saved.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// The step at which a checkpoint was saved: what its format records, or else a counter in
/// trainer_state.json, in the saved tree, in the optimizer or in the folder's name.
std::optional<int64_t> training_step(const Checkpoint& checkpoint);

/// How many steps the optimizer has counted for its first parameter.
std::optional<int64_t> optimizer_step(const Checkpoint& checkpoint);

}  // namespace reshard
