// The weighted mean of several checkpoints of one model.
#pragma once

#include "transforms/translate.h"

namespace reshard {

/// The result has the names, the layout and the side files of the first checkpoint, and no
/// optimizer. If the checkpoints spell the model differently, it has transformers' names instead.
/// `weights` add up to 1. `translation` is for those that have Megatron's or Meta's names.
Checkpoint average_of(std::vector<Checkpoint> models, std::span<const double> weights,
                      const Translation& translation);

}  // namespace reshard
