// What another framework saved beside its tensors, as DeepSpeed wants it.
#pragma once

#include "formats/driver.h"

namespace reshard::deepspeed {

/// Its scheduler and counters become the engine's, and the rest client state.
void convert_client_state(Checkpoint& model, const WriteOptions& options);

/// The Trainer loads scheduler.pt, and not the engine's copy.
void fit_scheduler_file(const Checkpoint& source, Plan& plan);

/// Writes that file from `model`, which has the engine's copy, if a Trainer would miss it.
void add_scheduler_file(const Checkpoint& source, const Checkpoint& model,
                        const WriteOptions& options, Plan& plan);

}  // namespace reshard::deepspeed
