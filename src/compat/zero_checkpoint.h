// What DeepSpeed's ZeROCheckpoint and zero_to_fp32.py need, with their results.
#pragma once

#include "jobs/output/job.h"

namespace reshard {

struct ZeroFiles {
  int64_t pp = 1;
  int64_t tp = 1;
  int64_t dp = 1;
  /// The optimizer's files, by data-parallel rank, then pipeline stage, then tensor rank.
  std::vector<fs::path> paths;
};

/// Throws if one is missing or too many. Needs no partition rules.
ZeroFiles zero_files(const fs::path& checkpoint);

/// Floating buffers as float32, frozen weights as they are stored, the master weights, then tied
/// names.
std::vector<NamedTensor> zero_fp32_weights(const fs::path& checkpoint, const SourceOptions& choice,
                                           bool exclude_frozen);

/// Writes those into the folder `out`, replacing weights of the same format. Of `options` it takes
/// the source, the dtype, the format and the size of a shard, which is unlimited if unset.
JobReport zero_to_fp32(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                       bool exclude_frozen, JobSettings settings);

}  // namespace reshard
