// A run's own config and tokenizer describe what was trained, so they win. The base model only
// fills in what the run lacks.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Adds the base's files to the run's side files, for each kind of which the run has none.
void fill_side_files(Checkpoint& run, const Checkpoint& base);

}  // namespace reshard
