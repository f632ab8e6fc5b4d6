// The `sharded_state` of vLLM, in which each worker saves its share of the running model:
//
//   model-rank-<tensor rank>-part-<n>.safetensors
//   model-pp-<stage>-tp-<tensor rank>-part-<n>.safetensors
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kVllmFormat{.name = "vllm", .framework = Framework::kTransformers};

FormatDriver vllm_driver();

}  // namespace reshard
