// Megatron's checkpoints, as a file for each model-parallel rank or as torch_dist.
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kMegatronFormat{.name = "megatron", .framework = Framework::kMegatron};
inline constexpr FormatInfo kMegatronDistFormat{.name = "megatron-dist",
                                                .framework = Framework::kMegatron};
/// This is torch_dist with the files that Megatron-Bridge keeps beside it. It is read as that.
inline constexpr FormatInfo kMegatronBridgeFormat{.name = "megatron-bridge",
                                                  .framework = Framework::kMegatron};

FormatDriver megatron_driver();

}  // namespace reshard
