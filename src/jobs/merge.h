// `merge`, and what it shares with the other jobs that write whole tensors.
#pragma once

#include "formats/hf/write.h"
#include "jobs/locate.h"
#include "jobs/select.h"
#include "reshard/reshard.h"

namespace reshard {

JobReport merge(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                Job job);

/// The name that transformers looks for.
std::string model_file_name(WeightsFormat format);

/// What is in `folder` that a file or shards called `name` would replace, hide or be hidden by.
Destination weights_destination(const fs::path& folder, const std::string& name);

/// Tells the user what a file of whole tensors has no room for.
void note_what_is_left_out(const Checkpoint& checkpoint, Job& job);

}  // namespace reshard
