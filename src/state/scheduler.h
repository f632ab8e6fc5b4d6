// Learning rate schedulers, as each framework saves them.
//
// A job builds the curve from its own settings, and takes from a checkpoint how far along it is. So
// one scheduler's state is translated into another's by the number of steps taken.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

enum class SchedulerKind : uint8_t {
  kNone,
  kTorch,      ///< Counts in `last_epoch`.
  kDeepSpeed,  ///< Saves only `last_batch_iteration`, which is one less than the steps taken.
  kMegatron,   ///< Counts samples.
  kOther,
};

/// The scheduler's state, from the saved tree or else from a file beside it. The paths of the
/// leaves start at the scheduler's own root.
StateDict saved_scheduler(const Checkpoint& checkpoint);

bool has_field(const StateDict& scheduler, std::string_view key);
SchedulerKind scheduler_kind(const Checkpoint& checkpoint);

/// The `last_batch_iteration` that a DeepSpeed scheduler would have at this checkpoint.
int64_t last_batch_iteration(const Checkpoint& checkpoint);

/// Replaces the scheduler with one of the kind `target`, and adds a note. Throws if there is no
/// translation between the two kinds.
void translate_scheduler(Checkpoint& checkpoint, SchedulerKind target);

/// accelerate steps its scheduler once for each rank. This multiplies the count of a translated
/// state to match, and leaves any other state as it is.
StateDict counted_for_each_rank(StateDict scheduler, int64_t ranks);

/// torch's schedulers have lists with an entry for each group. After the groups have changed, new
/// group `i` gets the entry of old group `sources[i]`.
void follow_new_groups(Checkpoint& checkpoint, size_t old_count, std::span<const size_t> sources);
/// Moves the scheduler from its side file into the extras, so that a writer can save it anew.
void move_scheduler_into_tree(Checkpoint& checkpoint);

}  // namespace reshard
