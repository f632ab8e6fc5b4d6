// The model families that are translated between frameworks. Each is a row of a table, which says
// what features the family has, how transformers names its tensors, and what its config.json says.
#pragma once

#include "models/blocks/naming.h"
#include "models/families/keys.h"

namespace reshard {

/// How a vision tower lies in Megatron's model. See towers.h.
enum class Tower : uint8_t {
  kNone,
  kCopied,   ///< It is transformers' own module, whole on each rank.
  kRebuilt,  ///< It is made of Megatron's layers.
};

struct ModelFamily {
  std::string_view model_type;
  /// This is empty if only a config.json can select the family. That holds for a model with remote
  /// code or with a tower, which no run describes.
  std::string_view class_name;
  /// Each model of the family has these features, and may have those of `optional` too.
  Features required;
  Features optional;
  ConfigKeys keys;
  /// This is empty if transformers uses the common names.
  Naming naming;
  Tower tower = Tower::kNone;
  /// How many layers of multi-token prediction its files have names for.
  int64_t most_mtp_layers = kMostLayers;
};

/// If several families fit a model that has no config.json, the first of them counts.
std::span<const ModelFamily> all_families();

/// Gives the family with this `model_type` in its config.json, or null.
const ModelFamily* find_family(std::string_view model_type);

/// Whether it is known how vLLM fuses and cuts the tensors of a type. Other types may do so
/// otherwise, even where their names are the same.
bool has_known_vllm_layout(std::string_view model_type);

}  // namespace reshard
