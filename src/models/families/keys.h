// Describes the keys of a config.json, so that one table serves to read and to write it.
#pragma once

#include "models/blocks/architecture.h"

namespace reshard {

/// A key that holds one of the model's sizes. None stands for zero.
struct SizeKey {
  static constexpr int64_t kRequired = -1;
  /// What is written for a size of zero.
  enum class Zero : uint8_t { kNothing, kNone, kZero };

  std::string_view key;
  Size size = nullptr;
  /// The value for a file that lacks the key. With zero, the size stays unknown or is derived.
  int64_t fallback = 0;
  Zero zero = Zero::kNothing;
  /// If this is set, the key counts multiples of that size.
  Size unit = nullptr;
};

/// A key that holds a number. None stands for zero.
struct NumberKey {
  std::string_view key;
  Number number = nullptr;
  double fallback = 0;
};

/// A key that is true if the model has a feature, or if it lacks it.
struct FeatureKey {
  std::string_view key;
  Feature feature;
  bool fallback = false;
  bool is_negated = false;
};

/// A key that tells which layers are in one of the model's lists.
struct LayersKey {
  enum class Form : uint8_t {
    kKinds,  ///< It has a name for each layer. If it is there, it overrules the list's other keys.
    kNumbers,  ///< It has the layers' numbers.
    kFirst,    ///< It counts the first layers.
    kPeriod,   ///< With a value of N, all layers but every Nth are in the list.
  };

  /// This is empty if only `fallback` counts.
  std::string_view key;
  LayerList list = nullptr;
  Form form = Form::kKinds;
  int64_t fallback = 0;
  /// For kKinds, the names of a layer in the list and of any other.
  std::string_view listed_kind;
  std::string_view other_kind;
};

/// The keys of a file of settings, and the defaults of the code that reads it.
struct ConfigKeys {
  /// If two rows have the same key or the same member, the later one counts.
  std::vector<SizeKey> sizes;
  std::vector<NumberKey> numbers;
  std::vector<FeatureKey> features;
  /// Only the first key of each list is written.
  std::vector<LayersKey> layers;
  /// These keys change what the weights compute, unless they have the value that is given here.
  std::vector<std::pair<std::string_view, bool>> refused;
  /// These keys are refused if their function is false of their value.
  std::vector<std::pair<std::string_view, bool (*)(Value)>> checked;
  /// These keys are written with this text, and refused with any other.
  std::vector<std::pair<std::string_view, std::string_view>> fixed;
  /// These keys are only written.
  std::vector<std::pair<std::string_view, double>> written;
  std::string_view activation = "hidden_act";

  double rope_base = 1e4;
  /// The default of `partial_rotary_factor`. It is unset if the model always rotates whole heads.
  std::optional<double> rotary_share;
  /// The default of `rope_local_base_freq`. It is unset if all layers have one base.
  std::optional<double> local_rope_base;
  /// The scaling of a file that has none, as JSON.
  std::string_view default_scaling;
  /// The default of `sliding_window`, where zero is none. It is unset if there is no such key.
  std::optional<int64_t> window;
  /// Whether a model with a window rotates only in the layers that have it.
  bool rotates_only_in_windows = false;
  /// How many of its best experts make up the score of a group.
  int64_t scores_per_group = 2;
  /// Whether `topk_method` decides if the groups of experts count.
  bool has_topk_method = false;
};

}  // namespace reshard
