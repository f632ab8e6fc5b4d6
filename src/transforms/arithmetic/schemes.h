// The ways in which files store quantized weights. Each is found by the names and the types of its
// tensors, since a run's own save often has no config.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "state/settings.h"
#include "transforms/arithmetic/formulas.h"

namespace reshard {

/// Whether a `quantization_config` allows only schemes that can be decoded. An empty one does.
bool is_known_scheme(const Settings& settings);
/// The method that a `quantization_config` names, for messages.
std::string scheme_name(const Settings& settings);

class QuantizedWeights {
 public:
  /// `settings` are the `quantization_config`, and may be empty.
  QuantizedWeights(std::span<const NamedTensor> weights, const Settings& settings);

  /// If `name` is that of the codes of a known scheme, gives the plain weight and its name.
  std::optional<NamedTensor> decode(const std::string& name);
  /// Whether a tensor has gone into a decoded weight, as its scales or its table.
  bool was_used_up(const std::string& name) const { return used_.contains(name); }

 private:
  const Tensor* find(const std::string& name) const;
  Tensor take(const std::string& name);
  BlockShape block_for(const std::string& name, const Dims& shape, const Dims& grid) const;

  std::optional<NamedTensor> decode_fp8(const std::string& name, const Tensor& codes);
  std::optional<NamedTensor> decode_int4(const std::string& name, const Tensor& packed);
  Tensor decode_bitsandbytes(const std::string& name, const Tensor& packed, const Tensor& state);

  bool is_known_;
  bool is_fbgemm_;
  bool needs_zeros_;
  /// The sizes of blocks that the config names.
  std::vector<BlockShape> stated_;
  std::unordered_map<std::string, Tensor> tensors_;
  std::unordered_set<std::string> used_;
};

}  // namespace reshard
