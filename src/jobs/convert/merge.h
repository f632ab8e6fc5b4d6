// `merge` writes a checkpoint's tensors whole. The other jobs that write share its messages.
#pragma once

#include "containers/weight_files.h"
#include "jobs/locate/read.h"
#include "jobs/output/job.h"
#include "transforms/select.h"

namespace reshard {

JobReport merge(const Location& checkpoint, const Location& out, const MergeOptions& options,
                const ProcessGroup& processes = {});

/// Adds notes on the extras, side files and metadata that a file of whole tensors cannot hold.
void note_what_is_left_out(const Checkpoint& checkpoint, WeightsFormat format, Notes& notes);
/// Adds a note on the source's safetensors metadata, for an output that has no place for them.
void note_lost_metadata(const Checkpoint& checkpoint, Notes& notes);

/// Gives an error of the cause kUnreadableTensor a hint with the globs that leave out each
/// unreadable one of `tensors`. If all of them are readable, the hint becomes `otherwise`.
Error with_exact_exclusions(const Error& error, std::span<const NamedTensor> tensors,
                            Message otherwise);

/// Warns that the weight files `others` stay beside the output, and compete with it.
void warn_of_other_weights(std::span<const std::string> others, Job& job);

}  // namespace reshard
