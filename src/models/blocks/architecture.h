// Describes a decoder-only language model in no framework's terms: its features and its sizes.
#pragma once

#include <bitset>

#include "core/checkpoint.h"

namespace reshard {

/// A block that a model has, or a variant of one.
enum class Feature : uint8_t {
  kLearnedPositions,
  kRotaryPositions,
  kLayerNorm,
  kRmsNorm,
  kGatedMlp,  ///< SwiGLU.
  kPlainMlp,  ///< GELU.
  kLinearBias,
  kQkvBias,  ///< The queries, keys and values have a bias, and the other linear layers have none.
  kQkNorm,
  kGroupedQueries,
  kOwnHeadSize,  ///< The heads do not add up to the hidden size.
  kExperts,
  kDenseLayers,        ///< Some layers have experts, and others do not.
  kSoftmaxBeforeTopK,  ///< The weights of a token's experts do not add up to 1.
  kUntranslated,       ///< Marks a block that no family has. It must stay the last one.
};

/// A set of features.
class Features {
 public:
  Features(std::initializer_list<Feature> features = {}) {
    for (const Feature feature : features) set(feature);
  }

  void set(Feature feature, bool is_on = true) { bits_[static_cast<size_t>(feature)] = is_on; }
  void add(Features other) { bits_ |= other.bits_; }
  bool has(Feature feature) const { return bits_[static_cast<size_t>(feature)]; }
  bool has_any(Features other) const { return (bits_ & other.bits_).any(); }
  bool has_all(Features other) const { return (bits_ & other.bits_) == other.bits_; }
  /// Gives a line for each feature, with the settings that turn it on.
  std::vector<std::string> describe() const;

 private:
  std::bitset<static_cast<size_t>(Feature::kUntranslated) + 1> bits_;
};

/// A source's settings give most of this, and `check_shapes` adds what only the tensors show.
/// What is not known is zero or unset.
struct Architecture {
  Features features;
  int64_t layers = 0;
  int64_t hidden_size = 0;
  int64_t heads = 0;
  int64_t query_groups = 0;
  int64_t head_size = 0;
  int64_t mlp_width = 0;
  int64_t max_positions = 0;
  int64_t experts = 0;
  int64_t expert_width = 0;
  int64_t experts_per_token = 0;
  /// The rows of the embedding, padding included.
  int64_t vocabulary_rows = 0;
  /// The number of tokens.
  std::optional<int64_t> vocabulary;
  /// The layers without experts, in a model that has some.
  Dims dense_layers;
  std::optional<double> norm_epsilon;
  std::optional<double> rope_base;
  /// The factor of Llama 3's scaling, which is 1 for none.
  std::optional<double> rope_scaling;
  /// Another factor that the run was given, and that its release does not pass on to the model.
  std::optional<double> ignored_rope_scaling;
  /// How many tokens attention sees, or zero if it sees all of them.
  std::optional<int64_t> window;
  std::optional<bool> has_tanh_gelu;
  /// Whether the head shares the embedding's weight.
  bool is_tied = false;
  /// The source's settings that change what the weights compute and have no place above.
  std::vector<std::string> refused_settings;
  /// The file that this was read from, for messages.
  std::string source;

  bool has(Feature feature) const { return features.has(feature); }
};

/// Names one of the sizes of an architecture, so that a table can refer to it.
using Size = int64_t Architecture::*;

/// Gives a line for each setting that both record, and in which they differ.
std::vector<std::string> differences(const Architecture& left, const Architecture& right);

}  // namespace reshard
