// `convert` writes a checkpoint in another format, or for other ranks.
#pragma once

#include "jobs/output/job.h"

namespace reshard {

JobReport convert(const Location& checkpoint, const Location& out, ConvertOptions options,
                  const ProcessGroup& processes = {});

/// Converts the checkpoint that `read` gives. A job that verifies its output calls `read` a second
/// time, so that nothing that was done to the first copy can count as the truth. `file` is that of
/// the job's OutputPlace.
JobReport convert(const std::function<Checkpoint()>& read, const Target& target,
                  const ConvertOptions& options, Job& job, const std::string& file);

}  // namespace reshard
