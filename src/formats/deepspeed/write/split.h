// Cuts a whole model for the model-parallel ranks of a job.
#pragma once

#include "formats/deepspeed/job.h"

namespace reshard::deepspeed {

/// Each rank gets its parameters with their state, its groups, and the client state.
std::vector<Checkpoint> split_for(const ResumingJob& job, Checkpoint whole,
                                  const WriteOptions& options, WritePlan& result);

}  // namespace reshard::deepspeed
