// Checks weights against those of a base model.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// transformers 5 runs some models under other names than they are published with. This gives the
/// weights the base's, and leaves out the second names of tied weights that the base leaves out.
void follow_base(std::vector<NamedTensor>& weights, const Checkpoint& base, Notes& notes);

/// Throws one error with every name that only one side has and every shape that differs.
/// `head_is_tied` excuses a head that either side leaves out.
void require_like(std::span<const NamedTensor> weights, const Checkpoint& base, bool head_is_tied);

/// The same for an adapter, against another adapter or against the model that it adapts.
void require_adapter_like(std::span<const NamedTensor> weights, const Checkpoint& base);

}  // namespace reshard
