// Files that come along because a side file names them: a model's own code, the modules of
// sentence-transformers, and further chat templates.
#pragma once

#include "transforms/side_files.h"

namespace reshard {

/// The files among `available` that `side_files` name as code, with all that those import.
std::vector<Location> code_named_by(std::span<const Location> side_files,
                                    std::span<const Location> available);

/// Adds all that the side files among `outputs` name.
void add_dependents(const Checkpoint& checkpoint, std::vector<Output>& outputs);

}  // namespace reshard
