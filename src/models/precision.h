// Tensors whose type is part of what the model is, so that a cast would give another model.
#pragma once

#include <string_view>
#include <unordered_map>

#include "core/state_dict.h"

namespace reshard {

/// Whether frameworks keep this tensor in float32 when the rest of the model runs in `dtype`.
/// `model_type` is that of config.json, and may be empty.
bool stays_float32(std::string_view name, std::string_view model_type, DType dtype);
/// Whether transformers' own lists for that type of model keep the tensor in float32.
bool is_listed_as_float32(std::string_view name, std::string_view model_type, DType dtype);

/// Finds the tensors of quantized layers: the codes, and the scales and tables that give them their
/// meaning. Each name maps to the codes of its layer.
std::unordered_map<std::string, NamedTensor> quantized_tensors(
    std::span<const NamedTensor> weights);

}  // namespace reshard
