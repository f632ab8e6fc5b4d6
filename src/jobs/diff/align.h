// Brings two checkpoints to the same names and shapes, as far as they are the same model.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Changes both checkpoints until the same model would give the same tensors. Each choice that a
/// user should know of is added to `notes`.
void align(std::array<Checkpoint, 2>& models, const DiffOptions& options, Notes& notes);

// These steps of `align` are for an export, which may have fewer tensors or other names than the
// run that it was made from. Each gives `own` the form of the export `other`.

/// If `own` is a file of merged optimizer state and `other` has an optimizer, this turns the file's
/// tensors back into an optimizer's state.
void take_merged_optimizer(Checkpoint& own, const Checkpoint& other);

/// If `other` is a saved adapter and `own` is a whole peft model, this leaves only what peft saves.
void reduce_to_adapter(Checkpoint& own, const Checkpoint& other, Notes& notes);

/// A DCP stores a tied weight once for each name. If `other` has it only once, this makes the copy
/// a second name again.
void tie_copies(Checkpoint& own, const Checkpoint& other);

}  // namespace reshard
