// DeepSpeed's tag folders: ZeRO stages 0 to 3, pipelines, experts and Universal checkpoints.
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kDeepSpeedFormat{
    .name = "deepspeed", .framework = Framework::kDeepSpeed, .keeps_wrappers = true};

FormatDriver deepspeed_driver();

// The drop-ins for DeepSpeed's own tools use the rest. `source` must have been read by this driver.

struct ZeroFiles {
  int64_t pp = 1;
  int64_t tp = 1;
  int64_t dp = 1;
  /// The optimizer's files, by data-parallel rank, then pipeline stage, then tensor rank.
  std::vector<Location> paths;
};

/// Lists a checkpoint's optimizer files. Throws if any is missing, or if the folder has others.
ZeroFiles zero_files_of(const Checkpoint& source);
/// Puts the parameters into the order of zero_to_fp32.py, which decides the shard of each.
void sort_as_zero_to_fp32(Checkpoint& source);

}  // namespace reshard
