// Tensors whose type is part of what the model is, so that a cast would give another model.
#pragma once

#include <string_view>
#include <unordered_map>

#include "models/transformers/model.h"

namespace reshard {

/// The tensors that stay in float32 when the rest of a model runs in a narrower `dtype`.
class Float32Tensors {
 public:
  /// `config` is the model's config.json, and may be empty.
  Float32Tensors(const Checkpoint& checkpoint, const Settings& config);

  /// Whether transformers' own lists for this model have the tensor.
  bool is_listed(const Parameter& parameter, DType dtype) const;
  /// Whether they have it, or all frameworks keep a tensor of its name in float32.
  bool has(const Parameter& parameter, DType dtype) const;

 private:
  std::optional<transformers::Model> model_;
};

/// Finds the tensors of quantized layers: the codes, and the scales and tables that give them their
/// meaning. Each name maps to the codes of its layer.
std::unordered_map<std::string, NamedTensor> quantized_tensors(
    std::span<const NamedTensor> weights);

}  // namespace reshard
