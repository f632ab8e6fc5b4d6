// The model families that are translated between frameworks. Each is a row of a table, which says
// what features the family has, how transformers names its tensors, and what its config.json says.
#pragma once

#include "models/blocks/naming.h"

namespace reshard {

/// A key that holds one of the model's sizes.
struct SizeKey {
  static constexpr int64_t kRequired = -1;

  std::string_view key;
  Size size = nullptr;
  /// The value for a file that lacks the key. With zero, the size stays unknown or is derived.
  int64_t fallback = 0;
};

/// A key that is true if the model has a feature, or if it lacks it.
struct FeatureKey {
  std::string_view key;
  Feature feature;
  bool is_negated = false;
};

/// The keys of a file of settings, and the defaults of the code that reads it.
struct ConfigKeys {
  /// If two rows have the same key or the same size, the later one counts.
  std::vector<SizeKey> sizes;
  std::pair<std::string_view, double> norm_epsilon;
  /// These keys change what the weights compute, unless they have the value that is given here.
  std::vector<std::pair<std::string_view, bool>> refused;
  std::vector<FeatureKey> features;
  double rope_base = 1e4;
  /// The default of `sliding_window`, where zero is none. It is unset if there is no such key.
  std::optional<int64_t> window;
};

struct ModelFamily {
  std::string_view model_type;
  std::string_view class_name;
  /// Each model of the family has these features, and may have those of `optional` too.
  Features required;
  Features optional;
  ConfigKeys keys;
  /// This is empty if transformers uses the common names.
  Naming naming;

  bool allows(Features features) const;
  bool fits(Features features) const { return features.has_all(required) && allows(features); }
};

std::span<const ModelFamily> all_families();

/// Gives the family with this `model_type` in its config.json, or null.
const ModelFamily* find_family(std::string_view model_type);

/// Gives the first family that has exactly the model's features, and throws if there is none.
const ModelFamily& family_for(const Architecture& model);

/// Throws unless some family allows the features that are known so far.
void require_possible_family(const Architecture& model);

}  // namespace reshard
