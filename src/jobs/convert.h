#pragma once

#include "jobs/job.h"
#include "reshard/reshard.h"

namespace reshard {

JobReport convert(const fs::path& checkpoint, const fs::path& out, const ConvertOptions& options,
                  Job job);

/// The half of `convert` that follows reading.
JobReport write_checkpoint(Checkpoint source, const fs::path& out, const ConvertOptions& options,
                           Job job);

}  // namespace reshard
