// Finds the damage that a reader cannot see, because each file is sound and they all fit together.
// Every job looks for it before it moves a byte, and `verify` uses the same code.
#pragma once

#include "core/checkpoint.h"
#include "core/plan.h"

namespace reshard {

/// Finds misplaced rank files, files from different steps, and ranks that may be missing. It reads
/// only the ends and the step counters of the files that the checkpoint was read from.
/// `source_ranks` is the number of ranks, if the user vouches for it.
std::vector<Error> find_damage(const Checkpoint& checkpoint, std::optional<int64_t> source_ranks);

/// Throws the first error that `find_damage` finds.
void require_undamaged(const Checkpoint& checkpoint, std::optional<int64_t> source_ranks);

/// Finds files that were saved under the name of another rank or layer. Unless `may_be_equal`, it
/// also finds files with the same data from which the model takes different parts.
std::vector<Error> find_misplaced_ranks(const Checkpoint& checkpoint, bool may_be_equal);

/// Between steps, ZeRO-3 and FSDP1 leave placeholders in a model's parameters: empty tensors, or
/// one rank's flat piece. A state dict that was saved without gathering holds those. This makes
/// each of them unreadable, with an error that says how it came about.
void refuse_ungathered_weights(Checkpoint& checkpoint);

/// Throws if a side file that the plan copies is cut short, or is not what its name says.
void require_sound_copies(const Plan& plan);

}  // namespace reshard
