// The damage that a reader cannot see, because each file is sound and they all fit together. Every
// job looks for it before it moves a byte, and `verify` does so with the same code.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// Looks only at the files that were read for this checkpoint, and only at their ends and counters.
/// `source_ranks` is the number of ranks, if the user vouches for it.
std::vector<Error> find_damage(const Checkpoint& checkpoint, std::optional<int64_t> source_ranks);

/// Throws the first of those.
void require_undamaged(const Checkpoint& checkpoint, std::optional<int64_t> source_ranks);

/// Throws if a side file that the plan copies is cut short, or is not what its name says.
void require_sound_copies(const Plan& plan);

}  // namespace reshard
