// Gives any checkpoint what DeepSpeed's files need to know about a model.
#pragma once

#include "formats/driver.h"

namespace reshard::deepspeed {

/// Settles the optimizer's groups and their order, which parameters are trainable, frozen, tied or
/// buffers, and a float32 master copy for each trainable one. Throws where the order is unknown.
void prepare_model(Checkpoint& model, const WriteOptions& options, WritePlan& result);

}  // namespace reshard::deepspeed
