// `merge`, and what it shares with the other jobs that write whole tensors.
#pragma once

#include "containers/weight_files.h"
#include "jobs/locate/locate.h"
#include "reshard/reshard.h"
#include "transforms/select.h"

namespace reshard {

JobReport merge(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                Job job);

/// Tells the user what a file of whole tensors has no room for.
void note_what_is_left_out(const Checkpoint& checkpoint, Job& job);
/// The same for an output that is not in safetensors.
void note_lost_metadata(const Checkpoint& checkpoint, Job& job);

}  // namespace reshard
