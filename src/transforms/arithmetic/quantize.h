// Quantizes a model's linear layers to FP8, in the form that transformers and vLLM read.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// The checkpoint must have the names that save_pretrained gives, and a config. Each quantized
/// weight gets a `weight_scale_inv` with a scale for each block of 128 × 128, and the config gets a
/// `quantization_config` that lists the other modules.
void quantize_to_fp8(Checkpoint& checkpoint);

}  // namespace reshard
