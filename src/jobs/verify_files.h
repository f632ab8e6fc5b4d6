// The checks of `verify` that look across files, and need no model to be assembled from them.
#pragma once

#include "containers/stored_files.h"
#include "jobs/findings.h"

namespace reshard {

/// Files of one kind that record different steps. Returns whether any two could be compared.
bool find_mixed_steps(std::span<const StoredFile> stored, Findings& findings);

/// Shards that lie beside those of the checkpoint, and that no index names.
void find_surplus_shards(const Origin& origin, Findings& findings);

}  // namespace reshard
