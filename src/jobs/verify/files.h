// The checks of `verify` that look across files, and need no model to be assembled from them.
#pragma once

#include "containers/stored_files.h"
#include "jobs/verify/findings.h"

namespace reshard {

/// Files of one kind that record different steps. Returns whether any two could be compared.
bool find_mixed_steps(std::span<const StoredFile> stored, Findings& findings);

/// What is wrong with single files, and what is missing or surplus by its name. `model` may be
/// null.
void find_file_faults(const Located& located, std::span<const StoredFile> stored,
                      const Checkpoint* model, Findings& findings);

}  // namespace reshard
