// The native part of the replacements for DeepSpeed's ZeROCheckpoint and zero_to_fp32.py.
#pragma once

#include "formats/deepspeed/driver.h"
#include "jobs/output/job.h"

namespace reshard {

/// Lists the rank files, and throws if one is missing or surplus. It needs no partition rules.
ZeroFiles zero_files(const Location& checkpoint);

/// The state dict of zero_to_fp32.py, in its order: floating buffers as float32, frozen weights as
/// they are stored, the master weights, and then tied names.
std::vector<NamedTensor> zero_fp32_weights(const Location& checkpoint, bool exclude_frozen);

/// Writes that state dict into the folder `out`, replacing weights of the same format. Of `options`
/// it uses only the dtype, the format and the size of a shard, which is unlimited if unset.
JobReport zero_to_fp32(const Location& checkpoint, const Location& out, const MergeOptions& options,
                       bool exclude_frozen);

}  // namespace reshard
