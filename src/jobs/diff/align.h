// Brings two checkpoints to the same names and shapes, as far as they are the same model.
#pragma once

#include "jobs/diff/diff.h"

namespace reshard {

/// What it did goes to `notes`.
void align(std::array<Checkpoint, 2>& models, const DiffOptions& options, Notes& notes);

}  // namespace reshard
