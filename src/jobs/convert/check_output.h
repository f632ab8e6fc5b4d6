// The check that JobSettings::verify asks for. It trusts nothing that the job had in memory. It
// opens the source and the output afresh, verifies the output's headers, and compares the two as
// `diff` does.
#pragma once

#include "jobs/output/job.h"

namespace reshard {

/// Checks the output of `merge`. `open_source` gives the tensors that the user asked for.
OutputCheck check_weight_files(std::function<std::vector<NamedTensor>()> open_source,
                               const Plan& plan);

/// Checks the output of `convert`. `open_source` gives the source after filters and casts.
OutputCheck check_checkpoint(std::function<Checkpoint()> open_source, const ConvertOptions& options,
                             const FormatInfo& format);

}  // namespace reshard
