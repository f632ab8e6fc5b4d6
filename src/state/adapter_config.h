// Makes the adapter_config.json that a run did not save.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// The names and the shapes of plain LoRA give all of its config but alpha, which verl records in
/// lora_train_meta.json. Without that file, or for any other method, this gives nothing.
/// `weights` have no wrappers in their names, and `base` may be null.
std::optional<Document> adapter_config_for(const Checkpoint& run,
                                           std::span<const NamedTensor> weights,
                                           const Checkpoint* base);

}  // namespace reshard
