// --verify: reads an output as any reader would, and compares it with what was to be written.
#pragma once

#include "jobs/job.h"

namespace reshard {

/// For files of whole tensors.
OutputCheck check_against(std::vector<NamedTensor> tensors, const Plan& plan);

/// For a checkpoint. `options` are those that its source was read with.
OutputCheck check_against(Checkpoint source, const ConvertOptions& options, Format format);

}  // namespace reshard
