// Chooses between the two spellings of a model of transformers: its live names, and those in files.
#pragma once

#include "core/checkpoint.h"
#include "reshard/options.h"

namespace reshard {

/// Gives a model the names that a training job loads. Those are the names of `like`, if that is a
/// save of the job, and else the live names of transformers 5. A run keeps the live names it has.
/// `like` may also be a base model with a config.json, or null. Returns whether it was of any use.
bool spell_for_job(Checkpoint& source, const Checkpoint* like, bool was_translated);

/// The same checkpoint with the live names of transformers 5, if those differ from its own.
std::optional<Checkpoint> with_live_names(const Checkpoint& checkpoint);

/// Gives two checkpoints the same names, as far as they are two spellings of one model.
void spell_alike(std::array<Checkpoint, 2>& models);

/// Adds the tensors of `base` that transformers never loads, and that no run can have saved.
/// `selection` tells how the run's own tensors are going to be renamed.
Checkpoint add_unloaded_tensors(const Checkpoint& base, const Selection& selection, Checkpoint run);

}  // namespace reshard
