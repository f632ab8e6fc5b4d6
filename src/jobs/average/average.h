// `average` writes the weighted mean of several checkpoints of one model.
#pragma once

#include "jobs/output/job.h"

namespace reshard {

JobReport average(std::span<const Location> checkpoints, const Location& out,
                  const AverageOptions& options, const ProcessGroup& processes = {});

}  // namespace reshard
