// PEFT adapters.
#pragma once

#include <vector>

#include "core/state_dict.h"

namespace reshard {

bool is_adapter(std::span<const NamedTensor> weights);

/// A whole peft model's state dict has the frozen base too, and the adapter's name in its keys.
/// This leaves what peft saves of it, and returns the names left out. `trained_biases` is the
/// adapter config's "bias".
std::vector<std::string> keep_only_adapter(std::vector<NamedTensor>& weights,
                                           std::string_view trained_biases);

/// As opposed to a module that is saved whole.
bool is_added_by_adapter(std::string_view name);

/// The name in the base model of the weight that an adapter's tensor changes or replaces.
std::string base_name_of(std::string_view adapter_tensor);

}  // namespace reshard
