// `convert`: a checkpoint in another format, or for other ranks.
#pragma once

#include "jobs/output/job.h"
#include "reshard/reshard.h"

namespace reshard {

JobReport convert(const fs::path& checkpoint, const fs::path& out, const ConvertOptions& options,
                  Job job);

/// The half of `convert` that follows reading. `open` gives the source. It is called again for
/// --verify, so that nothing that the conversion did to its copy can count as the truth.
JobReport write_checkpoint(const std::function<Checkpoint()>& open, const fs::path& out,
                           const ConvertOptions& options, Job job);

}  // namespace reshard
