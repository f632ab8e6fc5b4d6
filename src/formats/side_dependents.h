// Files that come along because a side file names them: a model's own code, the modules of
// sentence-transformers, and further chat templates.
#pragma once

#include "formats/format.h"

namespace reshard {

/// The files among `available` that `side_files` name as code, with all that those import.
std::vector<fs::path> code_named_by(std::span<const fs::path> side_files,
                                    std::span<const fs::path> available);

/// Adds all that the side files among `outputs` name.
void add_dependents(const Checkpoint& checkpoint, std::vector<Output>& outputs);

}  // namespace reshard
