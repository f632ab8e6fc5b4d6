// The number of tensor-parallel ranks, from what one of them holds. A count of files would miss
// that the last ones are gone.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Compares the width of a rank's attention with the hidden size. Unset if the names are unknown.
std::optional<int64_t> tensor_ranks_in_shapes(std::span<const Parameter> share);

/// `recorded` if it is set, or else by the shapes. `files` is how many ranks have one. If nothing
/// else tells, that is the number, and the checkpoint is marked as one that may lack ranks.
int64_t tensor_ranks_of(std::span<const Parameter> share, int64_t files,
                        std::optional<int64_t> recorded, Checkpoint& checkpoint);

/// The files of `ranks` ranks. Throws if any is missing, or if the `found` ones are more.
std::vector<Location> tensor_rank_files(const Location& folder, int64_t ranks, int64_t found,
                                        std::string (*name_of_rank)(int64_t));

}  // namespace reshard
