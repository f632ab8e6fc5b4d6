// The spellings and limits of options, which the command and Python share.
#pragma once

#include <optional>
#include <string_view>

#include "reshard/options.h"

namespace reshard {

inline constexpr int kMostThreads = 256;

inline std::optional<LayerNames> parse_layer_names(std::string_view name) {
  if (name == "local") return LayerNames::kLocal;
  if (name == "te") return LayerNames::kTransformerEngine;
  if (name == "te-grouped") return LayerNames::kGroupedExperts;
  return std::nullopt;
}

inline std::optional<Part> parse_part(std::string_view name) {
  if (name == "model") return Part::kModel;
  if (name == "master") return Part::kMaster;
  if (name == "optimizer") return Part::kOptimizer;
  return std::nullopt;
}

inline std::optional<OptimizerOrder> parse_optimizer_order(std::string_view name) {
  return name == "model" ? std::optional(OptimizerOrder::kModel) : std::nullopt;
}

inline std::optional<WeightsFormat> parse_weights_format(std::string_view name) {
  if (name == "safetensors") return WeightsFormat::kSafetensors;
  if (name == "torch") return WeightsFormat::kTorch;
  return std::nullopt;
}

}  // namespace reshard
