// The flat tensors that a job's optimizer makes of one model-parallel rank's parameters.
#pragma once

#include "formats/deepspeed/job.h"
#include "formats/deepspeed/partition.h"

namespace reshard::deepspeed {

struct Flat {
  size_t group = 0;
  /// The parameters in it, for each expert rank. The first rank's names stand for all.
  std::vector<std::vector<const Parameter*>> members;
  Dims gaps;
  Partition partition;
  /// How many ranks share it out.
  int64_t slices = 1;
};

/// Without `groups`, all trainable parameters form one. `rank` must outlive the result.
std::vector<Flat> flats_of(const Checkpoint& rank, std::vector<OptimizerGroup> groups,
                           const ResumingJob& job);

}  // namespace reshard::deepspeed
