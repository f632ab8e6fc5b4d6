// Megatron's `torch` format: a folder with one torch.save file for each model-parallel rank.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// `rank_folders` are those that exist, in order; the first has a file.
Checkpoint read_megatron_torch(const Location& folder, const std::vector<std::string>& rank_folders,
                               const ReadOptions& options);

}  // namespace reshard
