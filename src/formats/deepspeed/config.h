// The JSON file that configures a DeepSpeed job.
#pragma once

#include "base/location.h"
#include "core/dtype.h"
#include "state/settings.h"

namespace reshard::deepspeed {

/// The Trainer fills in the values that are "auto" when the job starts, so they count as absent.
Settings read_config(const Location& path);

/// The 16-bit type that the config enables, or else float32. Unset if that is left to the Trainer.
std::optional<DType> dtype_in_config(const Settings& config);

/// Whether the engine takes BF16_Optimizer in place of ZeRO stage 1, and so reads other fields.
bool picks_bf16_optimizer(const Settings& config);

}  // namespace reshard::deepspeed
