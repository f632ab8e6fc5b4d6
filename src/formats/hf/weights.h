// Makes a run's weights those that save_pretrained would write.
#pragma once

#include "formats/hf/config.h"

namespace reshard {

/// Gives the tensors to write, and brings `config` into line with them. `config` and `base` may be
/// null. Throws if a layer is lost, or if the weights do not go with those of the base.
std::vector<NamedTensor> saved_weights(const Checkpoint& run, ModelConfig* config,
                                       const Checkpoint* base, Notes& notes);

}  // namespace reshard
