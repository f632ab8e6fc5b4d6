// The JSON file that configures a DeepSpeed job.
#pragma once

#include "state/settings.h"

namespace reshard::deepspeed {

/// Reads a DeepSpeed config. Values that are "auto" become None, since the Trainer fills them in
/// only when the job starts.
Settings read_config(const Location& path);

/// The 16-bit dtype that the config enables, or else float32. It is unset for "auto".
std::optional<DType> dtype_in_config(const Settings& config);

/// Whether zero_optimization names a device under `key`, such as "offload_param".
bool offloads(const Settings& zero, std::string_view key);

/// Whether the engine uses BF16_Optimizer for ZeRO stage 1, and so saves other fields.
bool picks_bf16_optimizer(const Settings& config);

}  // namespace reshard::deepspeed
