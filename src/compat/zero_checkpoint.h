// What DeepSpeed's ZeROCheckpoint and zero_to_fp32.py need, with their results.
#pragma once

#include "formats/deepspeed/driver.h"
#include "jobs/output/job.h"

namespace reshard {

/// Throws if one is missing or too many. Needs no partition rules.
ZeroFiles zero_files(const Location& checkpoint);

/// Floating buffers as float32, frozen weights as they are stored, the master weights, then tied
/// names.
std::vector<NamedTensor> zero_fp32_weights(const Location& checkpoint, bool exclude_frozen);

/// Writes those into the folder `out`, replacing weights of the same format. Of `options` it takes
/// the dtype, the format and the size of a shard, which is unlimited if unset.
JobReport zero_to_fp32(const Location& checkpoint, const Location& out, const MergeOptions& options,
                       bool exclude_frozen);

}  // namespace reshard
