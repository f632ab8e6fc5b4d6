// Finds the number of tensor-parallel ranks from what one of them holds. Counting the files would
// not show that the last ones are gone.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Gives `recorded` if it is set, and otherwise the number that the shapes show. If they show none,
/// it gives `files`, the number of rank files, and marks the checkpoint as one that may lack ranks.
int64_t tensor_ranks_of(std::span<const Parameter> share, int64_t files,
                        std::optional<int64_t> recorded, Checkpoint& checkpoint);

/// Gives the files of `ranks` ranks. Throws if one is missing, or if more than those were `found`.
std::vector<Location> tensor_rank_files(const Location& folder, int64_t ranks, int64_t found,
                                        std::string (*name_of_rank)(int64_t));

}  // namespace reshard
