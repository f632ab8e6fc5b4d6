// An export holds a model in the form that its loaders want, which may have fewer tensors or other
// names than the run had. These give a run that form, so that it can be compared with its export.
#pragma once

#include "jobs/diff/diff.h"

namespace reshard {

/// If `own` is what `merge --part optimizer` writes and `other` has an optimizer, this turns its
/// tensors back into an optimizer's state.
void take_merged_optimizer(Checkpoint& own, const Checkpoint& other);

/// If `other` is a saved adapter and `own` is a whole peft model, this leaves only what peft saves.
void reduce_to_adapter(Checkpoint& own, const Checkpoint& other, Notes& notes);

/// If `other` is a Hugging Face export, this takes the names under which that is published.
void take_published_names(Checkpoint& own, const Checkpoint& other);

/// A DCP stores a tied weight once for each name. If `other` has it only once, this makes the copy
/// a second name again.
void tie_copies(Checkpoint& own, const Checkpoint& other);
}  // namespace reshard
