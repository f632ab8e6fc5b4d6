// All that one model-parallel rank saved, with data parallelism undone.
#pragma once

#include "containers/torch/file.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/files.h"

namespace reshard::deepspeed {

/// `first` is the model file of the very first rank, which alone lists the tied weights. A
/// pipeline's parameters come without their weights, and a Universal checkpoint's without state.
Checkpoint read_model_rank(const TagFolder& tag, int64_t model_rank, const TorchFile& first,
                           bool reads_state);

}  // namespace reshard::deepspeed
