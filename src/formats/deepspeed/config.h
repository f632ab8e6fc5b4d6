// The JSON file that configures a DeepSpeed job.
#pragma once

#include "state/settings.h"

namespace reshard::deepspeed {

/// Reads a DeepSpeed config. Values that are "auto" become None, since the Trainer fills them in
/// only when the job starts.
Settings read_config(const Location& path);

/// The 16-bit dtype that the config enables, or else float32. It is unset if the config says
/// "auto".
std::optional<DType> dtype_in_config(const Settings& config);

/// Whether the engine uses BF16_Optimizer in place of ZeRO stage 1. That optimizer saves other
/// fields.
bool picks_bf16_optimizer(const Settings& config);

}  // namespace reshard::deepspeed
