#include <cmath>

#include "models/megatron/args.h"
#include "models/megatron/model_args.h"

namespace reshard {
namespace {

/// Sets only what differs from Megatron's defaults, so that the flags for a job stay few.
class ArgsWriter {
 public:
  explicit ArgsWriter(const Architecture& model) : model_(model) {}

  Document write() && {
    write_basics();
    write_attention();
    if (has(Feature::kRotaryPositions)) write_rotary();
    if (has(Feature::kLatentAttention)) write_latent_attention();
    if (has(Feature::kExperts)) write_experts();
    write_linear_attention();
    if (is_hybrid()) write_pattern();
    return args_.finish();
  }

 private:
  bool has(Feature feature) const { return model_.has(feature); }
  bool is_hybrid() const { return has(Feature::kHybrid) || has(Feature::kSplitLayers); }

  void flag_for(std::string_view key, Feature feature) {
    if (has(feature)) args_.set_flag(key, true);
  }
  void size(std::string_view key, int64_t count) {
    if (count > 0) args_.set_count(key, count);
  }
  void number(std::string_view key, std::optional<double> value, double usual) {
    if (value != usual) args_.set_number(key, value);
  }
  /// Megatron parses some numbers as integers.
  void whole_if_possible(std::string_view key, double value) {
    const bool is_whole = value == std::floor(value) && std::abs(value) < 1e15;
    args_.set(key, is_whole ? args_.arena().integer(static_cast<int64_t>(value))
                            : args_.arena().real(value));
  }
  void flags(std::string_view key, const Dims& list) {
    args_.set(key, args_.arena().integers(layer_flags(list, model_.layers)));
  }

  void write_basics() {
    using enum Feature;
    size("num_layers", model_.layers * (has(kSplitLayers) ? 2 : 1));
    size("mtp_num_layers", model_.mtp_layers);
    size("hidden_size", model_.hidden_size);
    size("ffn_hidden_size", model_.mlp_width);
    size("max_position_embeddings", model_.max_positions);
    size("vocab_size", model_.vocabulary_rows);
    args_.set_flag("untie_embeddings_and_output_weights", !model_.is_tied);
    args_.set_text("position_embedding_type", has(kLearnedPositions) ? "learned_absolute" : "none");
    flag_for(kScalesEmbeddingsKey, kScaledEmbedding);
    number("final_logit_softcapping", model_.logit_softcap, 0);

    args_.set_text("normalization", has(kRmsNorm) ? "RMSNorm" : "LayerNorm");
    args_.set_number("norm_epsilon", model_.norm_epsilon);
    args_.set_number("layernorm_epsilon", model_.norm_epsilon);
    flag_for("layernorm_zero_centered_gamma", kZeroCentredNorms);
    flag_for("apply_layernorm_1p", kZeroCentredNorms);

    args_.set_flag("add_bias_linear", has(kLinearBias));
    args_.set_flag("swiglu", has(kGatedMlp) && !has(kGeluGate) && !has(kClampedGate));
    flag_for("squared_relu", kSquaredRelu);
    flag_for("quick_geglu", kClampedGate);
    if (has(kClampedGate)) args_.set_number("glu_linear_offset", 1);
    number("activation_func_clamp_value", model_.gate_limit, 0);
    flag_for("gated_linear_unit", kGeluGate);
    if (has(kGeluGate)) args_.set_text("activation_func", "fast_gelu");
    if (has(kPlainMlp) && !has(kSquaredRelu)) {
      args_.set_flag("bias_gelu_fusion", model_.has_tanh_gelu.value_or(false));
      // Megatron compares this on loading if the job has a vocab_file.
      args_.set_text("tokenizer_type", "GPT2BPETokenizer");
    }
  }

  void write_attention() {
    using enum Feature;
    size("num_attention_heads", model_.heads);
    if (!has(kLatentAttention)) size("kv_channels", model_.head_size);
    args_.set_flag("group_query_attention", has(kGroupedQueries));
    size("num_query_groups", model_.query_groups);
    args_.set_flag("add_qkv_bias", model_.features.has_any({kLinearBias, kQkvBias}));
    args_.set_flag("qk_layernorm",
                   model_.features.has_any({kQkNorm, kWideQkNorm, kLatentAttention}));
    flag_for("attention_output_gate", kGatedAttention);
    if (has(kSinks)) args_.set_text("softmax_type", "learnable");
    number("attn_logit_softcapping", model_.attention_softcap, 0);
    if (const double scalar = model_.query_scalar.value_or(0); scalar != 0)
      args_.set_number("softmax_scale", 1 / std::sqrt(scalar));
    const int64_t window = model_.window.value_or(0);
    if (window == 0) return;
    args_.set("window_size", args_.arena().integers({window - 1, 0}, Value::Kind::kTuple));
    if (std::ssize(model_.windowed_layers) < model_.layers)
      flags("window_attn_skip_freq", model_.windowed_layers);
  }

  void write_rotary() {
    const bool is_latent = has(Feature::kLatentAttention);
    const bool has_yarn = model_.yarn_factor != 1;
    const bool has_sections = !model_.rotary_sections.empty();
    args_.set_text("position_embedding_type", has_yarn && !is_latent ? "yarn"
                                              : has_sections         ? "mrope"
                                                                     : "rope");
    if (has_sections) args_.set("mrope_section", args_.arena().integers(model_.rotary_sections));
    whole_if_possible("rotary_base", model_.rope_base.value_or(1e4));
    args_.set_number("rotary_percent", model_.rotary_share);
    flag_for("rotary_interleaved", Feature::kInterleavedRotary);
    args_.set_flag("use_rope_scaling", model_.rope_scaling != 1);
    number("rope_scaling_factor", model_.rope_scaling, 1);
    number(kLocalRotaryBaseKey, model_.local_rope_base, 0);
    number(kLinearRopeScalingKey, model_.linear_rope_scaling, 1);
    if (!model_.unrotated_layers.empty()) flags("no_rope_freq", model_.unrotated_layers);
    if (is_latent) args_.set_text("rope_type", has_yarn ? "yarn" : "rope");
    if (!has_yarn && !is_latent) return;

    const auto key = [&](std::string_view name) {
      return formatted("{}{}", is_latent ? "" : "yarn_", name);
    };
    args_.set_number("rotary_scaling_factor", model_.yarn_factor);
    number("mscale", model_.yarn_mscale, 1);
    number("mscale_all_dim", model_.yarn_mscale_all_dim, 0);
    number(key("beta_fast"), model_.yarn_beta_fast, 32);
    number(key("beta_slow"), model_.yarn_beta_slow, 1);
    if (model_.yarn_positions != 4096)
      whole_if_possible(key("original_max_position_embeddings"), model_.yarn_positions.value_or(0));
    if (has(Feature::kUnroundedYarn)) args_.set_flag("yarn_correction_range_round_to_int", false);
  }

  void write_latent_attention() {
    args_.set_flag("multi_latent_attention", true);
    size("q_lora_rank", model_.query_rank);
    size("kv_lora_rank", model_.key_value_rank);
    size("qk_head_dim", model_.head_size);
    size("qk_pos_emb_head_dim", model_.rotary_head_size);
    size("v_head_dim", model_.value_head_size);
    number("attention_latent_norm_epsilon", model_.latent_norm_epsilon,
           model_.norm_epsilon.value_or(0));
    if (!has(Feature::kIndexer)) return;
    args_.set_text("experimental_attention_variant", "dsa");
    size("dsa_indexer_n_heads", model_.index_heads);
    size("dsa_indexer_head_dim", model_.index_head_size);
    size("dsa_indexer_topk", model_.indexed_tokens);
    flag_for("dsa_indexer_rope_interleaved", Feature::kInterleavedIndexer);
    args_.set_number("dsa_indexer_k_norm_epsilon", 1e-6);
  }

  void write_linear_attention() {
    if (has(Feature::kMamba)) {
      size("mamba_num_groups", model_.linear_key_heads);
      size("mamba_state_dim", model_.linear_key_size);
      size("mamba_num_heads", model_.linear_value_heads);
      size("mamba_head_dim", model_.linear_value_size);
    } else if (has(Feature::kDeltaNet)) {
      size("linear_num_key_heads", model_.linear_key_heads);
      size("linear_key_head_dim", model_.linear_key_size);
      size("linear_num_value_heads", model_.linear_value_heads);
      size("linear_value_head_dim", model_.linear_value_size);
      size("linear_conv_kernel_dim", model_.convolution_width);
      if (is_hybrid()) return;
      args_.set_text("experimental_attention_variant", "gated_delta_net");
      flags("linear_attention_freq", model_.delta_layers);
    }
  }

  void write_experts() {
    using enum Feature;
    size("num_experts", model_.experts);
    size("moe_ffn_hidden_size", model_.expert_width);
    size("moe_latent_size", model_.expert_latent_size);
    size("moe_shared_expert_intermediate_size", model_.shared_expert_width);
    flag_for("moe_shared_expert_gate", kSharedExpertGate);
    size("moe_router_topk", model_.experts_per_token);
    args_.set_flag("moe_router_pre_softmax", has(kUnnormalizedRouting));
    // Megatron has a bias only for a sigmoid router.
    if (has(kSigmoidRouter) || has(kExpertBias))
      args_.set_text("moe_router_score_function", "sigmoid");
    flag_for("moe_router_enable_expert_bias", kExpertBias);
    number("moe_router_topk_scaling_factor", model_.routed_scale, 1);
    if (model_.expert_groups > 1) {
      size("moe_router_num_groups", model_.expert_groups);
      size("moe_router_group_topk", model_.groups_per_token);
    }
    Dims has_experts = layer_flags(model_.dense_layers, model_.layers);
    for (int64_t& flag : has_experts) flag = 1 - flag;
    args_.set("moe_layer_freq", model_.dense_layers.empty() || is_hybrid()
                                    ? args_.arena().integer(1)
                                    : args_.arena().integers(has_experts));
  }

  void write_pattern() {
    std::string pattern = model_.pattern;
    for (int64_t step = 0; step < model_.mtp_layers; ++step) pattern += "/" + model_.mtp_pattern;
    if (has(Feature::kLatentAttention))
      std::ranges::replace(pattern, '*', has(Feature::kIndexer) ? 'D' : '+');
    args_.set_text("hybrid_layer_pattern", pattern);
  }

  const Architecture& model_;
  ArgsEditor args_;
};

}  // namespace

Document args_for(const Architecture& model) { return ArgsWriter(model).write(); }

}  // namespace reshard
