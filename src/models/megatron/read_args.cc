#include "base/text.h"
#include "models/megatron/args.h"
#include "models/megatron/model_args.h"

namespace reshard {
namespace {

/// Gives the first of these settings that is there, or else `fallback`.
double number_in(const Settings& args, std::initializer_list<std::string_view> keys,
                 double fallback) {
  for (const std::string_view key : keys) {
    if (args.has(key)) return args.number(key).value_or(fallback);
  }
  return fallback;
}

/// Reads a setting that has a flag for each layer, or a number N. The latter stands for all layers
/// but every Nth, or with `marks_nth` for only those.
Dims layers_in(const Settings& args, std::string_view key, int64_t layers, bool marks_nth) {
  if (args.get(key).is_sequence()) {
    const std::span<const Value> flags = args.get(key).items();
    return layers_where(std::min<int64_t>(layers, std::ssize(flags)),
                        [&](int64_t layer) { return is_truthy(flags[layer]); });
  }
  const int64_t period = args.is_set(key) ? args.required_count(key) : INT64_MAX;
  return layers_where(layers,
                      [&](int64_t layer) { return ((layer + 1) % period == 0) == marks_nth; });
}

/// Up to release 0.19, Megatron's training script records --rope-scaling-factor but never gives it
/// to the model. Only a training run has a seed among its args.
void read_llama3_scaling(const Settings& args, Architecture& model) {
  model.rope_scaling = 1;
  if (!args.is_set("use_rope_scaling")) return;
  model.rope_scaling = args.number("rope_scaling_factor").value_or(kDefaultRopeScaling);
  if (args.has("seed") && !args.is_set(kRopeFactorRanKey) &&
      model.rope_scaling != kDefaultRopeScaling)
    model.ignored_rope_scaling = std::exchange(model.rope_scaling, kDefaultRopeScaling);
}

/// Latent attention has YaRN unless it is told otherwise. Plain attention has settings of its own.
void read_yarn_args(const Settings& args, Architecture& model) {
  const bool is_latent = model.has(Feature::kLatentAttention);
  const auto number = [&](std::string_view key, double fallback) {
    const std::string own = formatted("yarn_{}", key);
    return is_latent ? number_in(args, {key}, fallback) : number_in(args, {own, key}, fallback);
  };
  const double factor = number("rotary_scaling_factor", is_latent ? 40 : 1);
  // Some training scripts have YaRN's settings built in.
  if (factor <= 1 && args.text("position_embedding_type") == "yarn" && !is_latent)
    model.refused_settings.emplace_back("position_embedding_type = yarn, with no factor");
  if (factor <= 1) return;
  if (is_latent ? args.text("rope_type") == "rope"
                : args.text("position_embedding_type") != "yarn") {
    if (is_latent && args.is_set("mscale_all_dim"))
      model.refused_settings.emplace_back("mscale_all_dim without YaRN");
    return;
  }
  model.yarn_factor = factor;
  model.yarn_positions = is_latent
                             ? number("original_max_position_embeddings", 4096)
                             : number_in(args, {"yarn_original_max_position_embeddings"}, 4096);
  model.yarn_beta_fast = number("beta_fast", 32);
  model.yarn_beta_slow = number("beta_slow", 1);
  model.yarn_mscale = number("mscale", 1);
  model.yarn_mscale_all_dim = number("mscale_all_dim", 0);
  constexpr std::string_view kRounds = "yarn_correction_range_round_to_int";
  model.features.set(Feature::kUnroundedYarn,
                     !is_latent && args.has(kRounds) && !args.is_set(kRounds));
  if (model.rotary_share != 1) model.refused_settings.emplace_back("rotary_percent with YaRN");
}

void read_rotary_args(const Settings& args, Architecture& model) {
  model.rope_base = args.number(args.has("rope_theta") ? "rope_theta" : "rotary_base");
  // Releases from before that setting had a fixed base.
  if (!model.rope_base && !args.document().root.find("rotary_base")) model.rope_base = 1e4;
  model.rotary_share = args.number("rotary_percent").value_or(1);
  model.features.set(Feature::kInterleavedRotary, args.is_set("rotary_interleaved"));
  if (args.is_set("mrope_section")) model.rotary_sections = args.get("mrope_section").dims();
  model.local_rope_base = args.number(kLocalRotaryBaseKey).value_or(0);
  model.linear_rope_scaling = args.number(kLinearRopeScalingKey).value_or(1);
  model.unrotated_layers = layers_in(args, "no_rope_freq", model.layers, /*marks_nth=*/true);
  read_llama3_scaling(args, model);
  read_yarn_args(args, model);
}

void read_attention_args(const Settings& args, Architecture& model) {
  model.features.set(Feature::kGatedAttention, args.is_set("attention_output_gate"));
  model.attention_softcap = args.number("attn_logit_softcapping").value_or(0);
  model.query_scalar = args.number("query_pre_attn_scalar").value_or(0);
  if (const std::optional<double> scale = args.number("softmax_scale"))
    model.query_scalar = 1 / (*scale * *scale);
  // Megatron counts the tokens to the left and to the right of the current one. A window that looks
  // to the right counts as none here, and is then refused as a setting.
  const Dims sides = args.is_set("window_size") ? args.get("window_size").dims() : Dims();
  model.window = sides.size() == 2 && sides[0] >= 0 && sides[1] == 0 ? checked_add(sides[0], 1) : 0;
  model.windowed_layers =
      layers_in(args, "window_attn_skip_freq", model.layers, /*marks_nth=*/false);
}

void read_latent_attention(const Settings& args, Architecture& model) {
  model.query_rank = args.count("q_lora_rank").value_or(0);
  model.key_value_rank = args.required_count("kv_lora_rank");
  model.head_size = args.required_count("qk_head_dim");
  model.rotary_head_size = args.required_count("qk_pos_emb_head_dim");
  model.value_head_size = args.required_count("v_head_dim");
  model.latent_norm_epsilon = args.has("attention_latent_norm_epsilon")
                                  ? args.number("attention_latent_norm_epsilon")
                                  : model.norm_epsilon;
  if (args.text("experimental_attention_variant") != "dsa" &&
      !contains(hybrid_pattern_in(args), "D"))
    return;
  model.index_heads = args.required_count("dsa_indexer_n_heads");
  model.index_head_size = args.required_count("dsa_indexer_head_dim");
  model.indexed_tokens = args.required_count("dsa_indexer_topk");
  model.features.set(Feature::kInterleavedIndexer, args.is_set("dsa_indexer_rope_interleaved"));
}

void read_linear_attention(const Settings& args, Architecture& model) {
  const std::string_view pattern = hybrid_pattern_in(args);
  if (contains(pattern, "M")) {
    model.linear_key_heads = args.count("mamba_num_groups").value_or(8);
    model.linear_key_size = args.count("mamba_state_dim").value_or(128);
    model.linear_value_size = args.count("mamba_head_dim").value_or(64);
    model.linear_value_heads =
        args.count("mamba_num_heads").value_or(2 * model.hidden_size / model.linear_value_size);
  } else if (contains(pattern, "G") ||
             is_one_of(args.text("experimental_attention_variant"), {"gated_delta_net", "gdn"})) {
    model.linear_key_heads = args.required_count("linear_num_key_heads");
    model.linear_key_size = args.required_count("linear_key_head_dim");
    model.linear_value_heads = args.required_count("linear_num_value_heads");
    model.linear_value_size = args.required_count("linear_value_head_dim");
    model.convolution_width = args.required_count("linear_conv_kernel_dim");
  }
}

void read_router(const Settings& args, Architecture& model) {
  model.experts_per_token = args.count("moe_router_topk").value_or(0);
  const bool is_sigmoid = args.text("moe_router_score_function") == "sigmoid";
  model.features.set(Feature::kSigmoidRouter, is_sigmoid);
  // A sigmoid router normalizes whenever it has more than one weight.
  model.features.set(Feature::kUnnormalizedRouting, is_sigmoid
                                                        ? model.experts_per_token == 1
                                                        : args.is_set("moe_router_pre_softmax"));
  if (args.is_set("moe_router_topk_scaling_factor"))
    model.routed_scale = args.number("moe_router_topk_scaling_factor");
  if (!args.is_set("moe_router_group_topk")) return;
  model.groups_per_token = args.required_count("moe_router_group_topk");
  model.expert_groups = args.required_count("moe_router_num_groups");
  model.scores_per_group = model.experts_per_token / model.groups_per_token;
}

/// A hybrid whose mixers and MLPs take turns is an ordinary model, whose layers are split in two.
void read_pattern(const Settings& args, Architecture& model) {
  std::string pattern(hybrid_pattern_in(args));
  std::erase(pattern, '|');
  if (pattern.empty()) return;
  bool takes_turns = pattern.size() % 2 == 0 && model.has(Feature::kRotaryPositions);
  for (size_t i = 0; i < pattern.size(); ++i)
    takes_turns = takes_turns && contains(i % 2 == 0 ? "*G+D" : "-E", pattern.substr(i, 1));
  model.features.set(takes_turns ? Feature::kSplitLayers : Feature::kHybrid);
  model.layers = std::ssize(pattern) / (takes_turns ? 2 : 1);
}

Features features_in(const Settings& args) {
  using enum Feature;
  const std::string_view positions = args.text("position_embedding_type");
  const bool is_latent = args.is_set("multi_latent_attention");
  const bool is_rotary = is_one_of(positions, {"rope", "yarn", "mrope"}) ||
                         args.is_set("use_rotary_position_embeddings");
  const bool has_gelu_gate =
      args.is_set("gated_linear_unit") && args.text("activation_func") == "fast_gelu";
  const bool is_gated = args.is_set("swiglu") || args.is_set("quick_geglu") || has_gelu_gate;
  Features features{args.text("normalization") == "RMSNorm" ? kRmsNorm : kLayerNorm,
                    is_gated ? kGatedMlp : kPlainMlp};
  features.set(kRotaryPositions, is_rotary || is_latent);
  features.set(kLearnedPositions, !is_rotary && positions != "none");
  features.set(kLatentAttention, is_latent);
  features.set(kGeluGate, has_gelu_gate);
  features.set(kClampedGate, args.is_set("quick_geglu"));
  features.set(kSquaredRelu, args.is_set("squared_relu"));
  features.set(kScaledEmbedding, args.is_set(kScalesEmbeddingsKey));
  features.set(kZeroCentredNorms,
               args.is_set("layernorm_zero_centered_gamma") || args.is_set("apply_layernorm_1p"));
  return features;
}

}  // namespace

Architecture architecture_in_args(const Settings& args) {
  using enum Feature;
  Architecture model{
      .features = features_in(args),
      .layers = args.required_count("num_layers"),
      .hidden_size = args.required_count("hidden_size"),
      .mlp_width = args.count("ffn_hidden_size").value_or(0),
      .max_positions = args.count("max_position_embeddings").value_or(0),
      .heads = args.required_count("num_attention_heads"),
      .query_groups = query_groups_in(args),
      .vocabulary = vocabulary_in(args),
      .norm_epsilon = args.number(args.has("norm_epsilon") ? "norm_epsilon" : "layernorm_epsilon"),
      .gate_limit = args.number("activation_func_clamp_value").value_or(0),
      .logit_softcap = args.number("final_logit_softcapping").value_or(0),
      .is_tied = !args.is_set("untie_embeddings_and_output_weights"),
      .source = args.where()};
  model.head_size = args.count("kv_channels").value_or(model.hidden_size / model.heads);
  if (!model.features.has_any({kGatedMlp, kSquaredRelu}))
    model.has_tanh_gelu = args.is_set("bias_gelu_fusion") || args.is_set("openai_gelu");
  reading(args.where(), [&] {
    read_pattern(args, model);
    read_attention_args(args, model);
    read_linear_attention(args, model);
    if (model.has(kLatentAttention)) read_latent_attention(args, model);
    if (model.has(kRotaryPositions)) read_rotary_args(args, model);
    if (args.is_set("num_experts")) read_router(args, model);
  });
  model.normalize();
  return model;
}

}  // namespace reshard
