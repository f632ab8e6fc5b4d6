// Describes a decoder-only language model in no framework's terms: its features and its sizes.
#pragma once

#include <bitset>

#include "core/checkpoint.h"

namespace reshard {

/// A block that a model has, or a variant of one.
enum class Feature : uint8_t {
  kLearnedPositions,
  kRotaryPositions,
  kInterleavedRotary,  ///< Neighbouring rows are rotated together, and not a head's two halves.
  kUnroundedYarn,      ///< YaRN does not round the ends of its ramp to whole dimensions.
  kScaledEmbedding,    ///< The embeddings are multiplied by the root of the hidden size.
  kValueHead,          ///< The head gives a few scores, and not one for each token.
  kMultiTokenPrediction,

  kLayerNorm,
  kRmsNorm,
  kZeroCentredNorms,  ///< A norm multiplies by 1 plus its weight.
  kPostNorms,         ///< The output of each block is normalized.
  kNoPreNorms,        ///< The input of each block is not.

  kGatedMlp,  ///< Its activation is SiLU, unless a feature below names another.
  kPlainMlp,  ///< Its activation is GELU, unless a feature below names another.
  kGeluGate,
  kClampedGate,  ///< A quick GELU, with both inputs clamped and 1 added to the linear one.
  kSquaredRelu,
  kLinearBias,

  kQkvBias,  ///< The queries, keys and values have a bias, and the other linear layers have none.
  kQkNorm,   ///< Each head is normalized by itself.
  kWideQkNorm,  ///< All heads are normalized together.
  kGroupedQueries,
  kOwnHeadSize,  ///< The heads do not add up to the hidden size.
  kGatedAttention,
  kSinks,
  kLatentAttention,
  kQueryRank,  ///< Latent attention compresses its queries too.
  kIndexer,    ///< A small attention chooses the tokens that the large one sees.
  kInterleavedIndexer,
  kDeltaNet,
  kMamba,
  kHybrid,       ///< Each layer has only a mixer, such as attention, or only an MLP.
  kSplitLayers,  ///< Megatron counts a layer's mixer and its MLP as two layers.

  kExperts,
  kDenseLayers,          ///< Some layers have experts, and others have a dense MLP.
  kUnnormalizedRouting,  ///< The weights of a token's experts do not add up to 1.
  kSigmoidRouter,
  kExpertBias,  ///< A bias takes part in choosing the experts, but not in weighting them.
  kSharedExpert,
  kSharedExpertGate,
  kLatentExperts,  ///< The experts work on fewer dimensions than the hidden size.

  // These only tell the layers of one model apart.
  kAttention,
  kDenseMlp,
  kMixerNorm,
  kMlpNorm,

  kUntranslated,  ///< Marks a block that no family has. It must stay the last one.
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

 private:
  std::bitset<static_cast<size_t>(Feature::kUntranslated) + 1> bits_;
};

/// The limit on a model's layers. It keeps a wrong setting from filling the memory.
inline constexpr int64_t kMostLayers = 1 << 16;

/// A source's settings give most of this, and `check_shapes` adds what only the tensors show.
/// What is not known is zero or unset.
struct Architecture {
  Features features;
  int64_t layers = 0;
  /// The further layers for multi-token prediction.
  int64_t mtp_layers = 0;
  int64_t hidden_size = 0;
  int64_t mlp_width = 0;
  int64_t max_positions = 0;
  /// The rows of the embedding, padding included.
  int64_t vocabulary_rows = 0;
  /// The rows of a value head.
  int64_t labels = 0;

  int64_t heads = 0;
  int64_t query_groups = 0;
  /// With latent attention, this is only the part of a head that is not rotated.
  int64_t head_size = 0;
  int64_t rotary_head_size = 0;
  int64_t value_head_size = 0;
  int64_t query_rank = 0;
  int64_t key_value_rank = 0;
  int64_t index_heads = 0;
  int64_t index_head_size = 0;
  int64_t indexed_tokens = 0;

  /// The sizes of a delta net or of Mamba-2. Mamba's groups are its key heads, and the size of its
  /// state is the size of a key.
  int64_t linear_key_heads = 0;
  int64_t linear_key_size = 0;
  int64_t linear_value_heads = 0;
  int64_t linear_value_size = 0;
  int64_t convolution_width = 0;

  int64_t experts = 0;
  int64_t expert_width = 0;
  int64_t expert_latent_size = 0;
  int64_t shared_expert_width = 0;
  int64_t experts_per_token = 0;
  /// A router may first choose some groups of experts, by the scores of each group's best few.
  /// All three are 1 if it does not.
  int64_t expert_groups = 1;
  int64_t groups_per_token = 1;
  int64_t scores_per_group = 1;

  /// Each of these lists holds the numbers of layers, in order.
  Dims dense_layers;
  Dims delta_layers;
  Dims windowed_layers;
  Dims unrotated_layers;
  /// A hybrid's layers: 'M' is Mamba, 'G' a delta net, '*' attention, '-' an MLP, and 'E' experts.
  std::string pattern;
  std::string mtp_pattern;

  /// The number of tokens.
  std::optional<int64_t> vocabulary;
  /// How many tokens the attention of `windowed_layers` sees, or zero if there are none.
  std::optional<int64_t> window;
  std::optional<double> norm_epsilon;
  std::optional<double> latent_norm_epsilon;

  std::optional<double> rope_base;
  /// The factor of Llama 3's scaling, which is 1 for none.
  std::optional<double> rope_scaling;
  /// Another factor that the run was given, and that its release does not pass on to the model.
  std::optional<double> ignored_rope_scaling;
  /// How much of each head is rotated.
  std::optional<double> rotary_share = 1;
  /// How multimodal RoPE shares a head among time, height and width.
  Dims rotary_sections;
  /// The other settings of YaRN keep these values while its factor is 1.
  std::optional<double> yarn_factor = 1;
  std::optional<double> yarn_positions = 4096;
  std::optional<double> yarn_beta_fast = 32;
  std::optional<double> yarn_beta_slow = 1;
  std::optional<double> yarn_mscale = 1;
  std::optional<double> yarn_mscale_all_dim = 0;
  /// If this is not zero, the windowed layers have this base, and only the others are scaled.
  std::optional<double> local_rope_base = 0;
  std::optional<double> linear_rope_scaling = 1;

  /// What the weights of a token's experts are multiplied by.
  std::optional<double> routed_scale = 1;
  /// Attention's scores are divided by the root of this. Zero stands for the size of a head.
  std::optional<double> query_scalar = 0;
  /// For each of these limits, zero is none.
  std::optional<double> gate_limit = 0;
  std::optional<double> attention_softcap = 0;
  std::optional<double> logit_softcap = 0;

  std::optional<bool> has_tanh_gelu;
  /// Whether the head shares the embedding's weight.
  bool is_tied = false;
  /// The source's settings that change what the weights compute and have no place above.
  std::vector<std::string> refused_settings;
  /// The file that this was read from, for messages.
  std::string source;

  bool has(Feature feature) const { return features.has(feature); }
  /// Gives one form to settings that have several with the same meaning, so that they compare.
  void normalize();
};

/// These name a part of an architecture, so that a table can refer to it.
using Size = int64_t Architecture::*;
using Number = std::optional<double> Architecture::*;
using LayerList = Dims Architecture::*;

/// Gives the numbers below `layers` of which `is_wanted` is true.
Dims layers_where(int64_t layers, const std::function<bool(int64_t)>& is_wanted);
/// Whether a setting that lists a window for each layer has only this one, and none.
bool are_windows_alike(Value windows, int64_t window);
/// Gives a 1 for each of `layers` layers that is in `list`, and a 0 for each other.
Dims layer_flags(const Dims& list, int64_t layers);

}  // namespace reshard
