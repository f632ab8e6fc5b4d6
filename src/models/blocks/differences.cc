#include "models/blocks/differences.h"

#include <algorithm>

namespace reshard {
namespace {

constexpr bool kInTensors = true;

constexpr auto kFeatureInfos = [] {
  using enum Feature;
  return std::to_array<FeatureInfo>({
      {kLearnedPositions, "learned positions", "position_embedding_type"},
      {kRotaryPositions, "rotary positions", "position_embedding_type"},
      {kInterleavedRotary, "rotary pairs of neighbouring rows", "rotary_interleaved"},
      {kScaledEmbedding, "scaled embeddings", "scale_embeddings"},
      {kMultiTokenPrediction, "multi-token prediction in 'mtp.*'", "mtp_num_layers", kInTensors},
      {kLayerNorm, "LayerNorm", "normalization"},
      {kRmsNorm, "RMSNorm", "normalization"},
      {kPostNorms, "a norm after each block", "post_layernorm", kInTensors},
      {kNoPreNorms, "no norm before a block", "input_layernorm", kInTensors},
      {kGatedMlp, "a gated MLP", "swiglu"},
      {kPlainMlp, "a plain MLP", "swiglu"},
      {kGeluGate, "a GELU in the gate", "activation_func"},
      {kClampedGate, "a clamped quick GELU in the gate", "quick_geglu"},
      {kSquaredRelu, "a squared ReLU", "squared_relu"},
      {kLinearBias, "a bias on each linear layer", "add_bias_linear", kInTensors},
      {kQkvBias, "a bias on queries, keys and values", "add_qkv_bias", kInTensors},
      {kQkNorm, "norms on queries and keys", "qk_layernorm", kInTensors},
      {kWideQkNorm, "norms over all queries and all keys", "qk_layernorm", kInTensors},
      {kGroupedQueries, "grouped queries", "num_query_groups", kInTensors},
      {kOwnHeadSize, "heads that do not add up to the hidden size", "kv_channels", kInTensors},
      {kGatedAttention, "gated attention", "attention_output_gate"},
      {kSinks, "attention sinks", "softmax_type", kInTensors},
      {kLatentAttention, "latent attention", "multi_latent_attention"},
      {kQueryRank, "compressed queries", "q_lora_rank", kInTensors},
      {kIndexer, "a sparse indexer", "experimental_attention_variant", kInTensors},
      {kInterleavedIndexer, "rotary pairs in the indexer", "dsa_indexer_rope_interleaved"},
      {kDeltaNet, "a gated delta net", "experimental_attention_variant", kInTensors},
      {kMamba, "Mamba-2", "hybrid_layer_pattern", kInTensors},
      {kHybrid, "layers of only one block", "hybrid_layer_pattern"},
      {kExperts, "experts", "num_experts", kInTensors},
      {kDenseLayers, "layers without experts", "moe_layer_freq", kInTensors},
      {kUnnormalizedRouting, "routing without norm_topk_prob", "moe_router_pre_softmax"},
      {kSigmoidRouter, "a sigmoid router", "moe_router_score_function"},
      {kExpertBias, "a bias for choosing experts", "moe_router_enable_expert_bias", kInTensors},
      {kSharedExpert, "a shared expert", "moe_shared_expert_intermediate_size", kInTensors},
      {kSharedExpertGate, "a gate on the shared expert", "moe_shared_expert_gate", kInTensors},
      {kLatentExperts, "experts in a latent space", "moe_latent_size", kInTensors},
  });
}();

template <typename Member>
struct Compared {
  Member member;
  std::string_view description;
  std::string_view setting;
};

/// Most of these decide the shapes of tensors, and so have no setting that could be ignored.
constexpr auto kComparedSizes = std::to_array<Compared<Size>>({
    {&Architecture::layers, "layers"},
    {&Architecture::hidden_size, "hidden size"},
    {&Architecture::heads, "attention heads"},
    {&Architecture::query_groups, "key and value heads"},
    {&Architecture::head_size, "head size"},
    {&Architecture::rotary_head_size, "rotary head size"},
    {&Architecture::value_head_size, "value head size"},
    {&Architecture::query_rank, "rank of the queries"},
    {&Architecture::key_value_rank, "rank of the keys and values"},
    {&Architecture::index_heads, "heads of the indexer"},
    {&Architecture::index_head_size, "head size of the indexer"},
    {&Architecture::indexed_tokens, "tokens that the indexer chooses", "dsa_indexer_topk"},
    {&Architecture::linear_key_heads, "key heads of linear attention"},
    {&Architecture::linear_key_size, "key size of linear attention"},
    {&Architecture::linear_value_heads, "value heads of linear attention"},
    {&Architecture::linear_value_size, "value size of linear attention"},
    {&Architecture::convolution_width, "width of the convolution"},
    {&Architecture::experts, "experts"},
    {&Architecture::expert_width, "width of an expert"},
    {&Architecture::expert_latent_size, "latent size of the experts"},
    {&Architecture::shared_expert_width, "width of the shared expert"},
});

constexpr auto kRouterSizes = std::to_array<Compared<Size>>({
    {&Architecture::experts_per_token, "experts for each token", "moe_router_topk"},
    {&Architecture::expert_groups, "groups of experts", "moe_router_num_groups"},
    {&Architecture::groups_per_token, "groups for each token", "moe_router_group_topk"},
    {&Architecture::scores_per_group, "experts that score a group", "moe_router_group_topk"},
});

constexpr auto kComparedNumbers = std::to_array<Compared<Number>>({
    {&Architecture::norm_epsilon, "norm epsilon", "norm_epsilon"},
    {&Architecture::rope_base, "rotary base or rope_theta", "rotary_base"},
    {&Architecture::local_rope_base, "rotary base of windowed layers", "rotary_base"},
    {&Architecture::rope_scaling, "rope_scaling factor", "rope_scaling_factor"},
    {&Architecture::linear_rope_scaling, "linear rope_scaling", "rope_scaling_factor"},
    {&Architecture::rotary_share, "rotated share of a head", "rotary_percent"},
    {&Architecture::yarn_factor, "YaRN's factor", "rotary_scaling_factor"},
    {&Architecture::yarn_positions, "YaRN's original length", "original_max_position_embeddings"},
    {&Architecture::yarn_beta_fast, "YaRN's fast beta", "beta_fast"},
    {&Architecture::yarn_beta_slow, "YaRN's slow beta", "beta_slow"},
    {&Architecture::yarn_mscale, "YaRN's scale of the rotary part", "mscale"},
    {&Architecture::yarn_mscale_all_dim, "YaRN's scale of the whole head", "mscale_all_dim"},
    {&Architecture::routed_scale, "scale of the routed experts", "moe_router_topk_scaling_factor"},
    {&Architecture::query_scalar, "square of attention's divisor", "softmax_scale"},
    {&Architecture::gate_limit, "limit of the gate", "activation_func_clamp_value"},
    {&Architecture::attention_softcap, "cap on attention's scores", "attn_logit_softcapping"},
    {&Architecture::logit_softcap, "cap on the logits", "final_logit_softcapping"},
});

/// Collects the discrepancies of two models.
struct Comparer {
  const Architecture& left;
  const Architecture& right;
  Discrepancies found;

  template <typename T>
  void compare(std::string_view description, std::string_view setting, const T& own,
               const T& other) {
    if (own == other) return;
    found.push_back({setting, formatted("{}{}: {} in {}, but {} in {}", description,
                                        setting.empty() ? "" : formatted(" ({})", setting), own,
                                        left.source, other, right.source)});
  }

  void compare_sizes(std::span<const Compared<Size>> rows) {
    for (const auto& [size, description, setting] : rows) {
      if (left.*size > 0 && right.*size > 0) compare(description, setting, left.*size, right.*size);
    }
  }

  void compare_lists(std::string_view description, std::string_view setting, LayerList list) {
    compare(description, setting, to_string(left.*list), to_string(right.*list));
  }
};

}  // namespace

std::span<const FeatureInfo> distinguishing_features() { return kFeatureInfos; }

const FeatureInfo& info_of(Feature feature) {
  return *std::ranges::find(kFeatureInfos, feature, &FeatureInfo::feature);
}

Discrepancies differences(const Architecture& left, const Architecture& right) {
  using enum Feature;
  Comparer comparer{left, right};
  const bool are_routers_known = left.experts_per_token > 0 && right.experts_per_token > 0;
  for (const auto& [feature, description, setting, shows_in_tensors] : kFeatureInfos) {
    const bool is_of_router = feature == kUnnormalizedRouting || feature == kSigmoidRouter;
    // These are only the other sides of features that are compared.
    const bool is_implied = feature == kRmsNorm || feature == kPlainMlp;
    if (!shows_in_tensors && !is_implied && (are_routers_known || !is_of_router))
      comparer.compare(description, setting, left.has(feature), right.has(feature));
  }
  comparer.compare_sizes(kComparedSizes);
  if (are_routers_known) comparer.compare_sizes(kRouterSizes);
  for (const auto& [number, description, setting] : kComparedNumbers) {
    const std::optional<double> own = left.*number;
    const std::optional<double> other = right.*number;
    if (own && other && (are_routers_known || number != &Architecture::routed_scale))
      comparer.compare(description, setting, *own, *other);
  }
  comparer.compare("YaRN without rounding", "yarn_correction_range_round_to_int",
                   left.has(kUnroundedYarn), right.has(kUnroundedYarn));
  if (left.has(kRotaryPositions) && !left.rope_scaling && right.rope_scaling == 1) {
    comparer.found.push_back({.line = formatted("use_scaled_rope is set in {}, but {} has no "
                                                "rope_scaling",
                                                left.source, right.source)});
  }
  if (left.window && right.window) {
    comparer.compare("attention window", "window_size", *left.window, *right.window);
    if (left.window == right.window)
      comparer.compare_lists("layers with a window", "window_attn_skip_freq",
                             &Architecture::windowed_layers);
  }
  comparer.compare_lists("layers without rotation", "no_rope_freq",
                         &Architecture::unrotated_layers);
  // Text has the same position on all three axes, so only a multimodal model shows these.
  if (!left.rotary_sections.empty() && !right.rotary_sections.empty())
    comparer.compare_lists("rotary sections", "mrope_section", &Architecture::rotary_sections);
  return std::move(comparer.found);
}

std::vector<std::string> heeded(const Discrepancies& discrepancies,
                                std::span<const std::string> ignored) {
  std::vector<std::string> lines;
  for (const auto& [setting, line] : discrepancies) {
    if (setting.empty() || std::ranges::count(ignored, setting) == 0) lines.push_back(line);
  }
  return lines;
}

}  // namespace reshard
