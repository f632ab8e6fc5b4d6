// `accelerate merge-weights`, with its arguments and its result.
#pragma once

#include "jobs/output/job.h"

namespace reshard {

struct MergeWeightsOptions {
  bool safe_serialization = true;
  bool remove_checkpoint_dir = false;
};

/// Writes one model.safetensors or pytorch_model.bin into the folder `out`, replacing one that is
/// there. Names stay as they are stored.
JobReport merge_weights(const Location& checkpoint, const Location& out,
                        const MergeWeightsOptions& options);

}  // namespace reshard
