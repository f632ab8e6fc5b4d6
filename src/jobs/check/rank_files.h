// Rank files that were copied over each other, or swapped. No checksum shows that.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Finds files that were saved under the name of another rank or layer. Unless `may_be_equal`, it
/// also finds files with the same data from which the model takes different parts.
std::vector<Error> find_misplaced_ranks(const Checkpoint& checkpoint, bool may_be_equal);

}  // namespace reshard
