// --verify. It trusts nothing that the job had in memory: it opens the source and the output
// afresh, looks at the output as `verify --quick` does, and compares the two as `diff` does.
#pragma once

#include "jobs/output/job.h"

namespace reshard {

/// For files of whole tensors. `open_source` gives the tensors that the user asked for.
OutputCheck check_weight_files(std::function<std::vector<NamedTensor>()> open_source,
                               const Plan& plan);

/// For a checkpoint. `open_source` gives the source after the user's filters and casts.
OutputCheck check_checkpoint(std::function<Checkpoint()> open_source, const ConvertOptions& options,
                             const FormatInfo& format);

}  // namespace reshard
