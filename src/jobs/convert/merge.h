// `merge`, and what it shares with the other jobs that write whole tensors.
#pragma once

#include "containers/weight_files.h"
#include "jobs/locate/read.h"
#include "reshard/reshard.h"
#include "transforms/select.h"

namespace reshard {

JobReport merge(const Location& checkpoint, const Location& out, const MergeOptions& options,
                const ProcessGroup& processes = {});

/// Tells the user what a file of whole tensors has no room for.
void note_what_is_left_out(const Checkpoint& checkpoint, Notes& notes);
/// The same for an output that is not in safetensors.
void note_lost_metadata(const Checkpoint& checkpoint, Notes& notes);

/// `others` are weight files that stay beside the output.
void warn_of_other_weights(std::span<const std::string> others, Job& job);

}  // namespace reshard
