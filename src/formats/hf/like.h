// Checks a run's weights against those of the model that it started from. Each check throws one
// error that lists every name that only one side has, and every shape that differs.
#pragma once

#include "formats/hf/config.h"
#include "models/transformers/live_model.h"

namespace reshard {

/// Allows what runs really change: the size of the vocabulary, and the head. A new size goes into
/// `config`, which may be null.
void fit_to_base(const transformers::LiveModel& run, const transformers::LiveModel& base,
                 ModelConfig* config, Notes& notes);

/// The same for a model that the table lacks, of which only the vocabulary may change. Second names
/// of tied weights are left out if the base leaves them out. If `head_is_tied`, either side may
/// lack the head.
void fit_unknown_model_to_base(std::vector<NamedTensor>& weights, const Checkpoint& base,
                               bool head_is_tied, ModelConfig* config, Notes& notes);

/// Checks an adapter against another adapter, or against the model that it adapts.
void require_adapter_like(std::span<const NamedTensor> weights, const Checkpoint& base);

}  // namespace reshard
