// The degrees of a checkpoint without `args`, as conversion scripts write them.
#pragma once

#include "formats/megatron/shares.h"
#include "models/rules/file.h"

namespace reshard {

/// `first` is what the first of `rank_folders` holds.
Grid infer_grid(std::span<const std::string> rank_folders, const Chunks& first,
                const RulesFile& rules, Checkpoint& checkpoint);

}  // namespace reshard
