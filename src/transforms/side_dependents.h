// Files that come along because a side file names them: a model's own code, the modules of
// sentence-transformers, and further chat templates.
#pragma once

#include "transforms/side_files.h"

namespace reshard {

/// The Python files among `available` that `side_files` name, and the files that those import.
std::vector<Location> code_named_by(std::span<const Location> side_files,
                                    std::span<const Location> available);

/// Adds to `outputs` a copy of each file that a side file among them depends on.
void add_dependents(const Checkpoint& checkpoint, std::vector<Output>& outputs);

}  // namespace reshard
