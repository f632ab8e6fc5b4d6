#include "models/megatron/settings.h"

#include "base/text.h"
#include "models/megatron/args.h"

namespace reshard {
namespace {

// Each of the lists that are text holds globs, with a space after each.

/// The settings that a translation carries over, or that the readers act on.
constexpr std::string_view kMappedSettings =
    // Sizes and kinds of blocks, under their names in `args` and in the config classes.
    "num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size "
    "norm_epsilon layernorm_epsilon gated_linear_unit bias_activation_fusion "
    "window_size rotary_base rope_theta rope_scaling_factor num_moe_experts moe_router_topk "
    "moe_router_pre_softmax layernorm_zero_centered_gamma apply_layernorm_1p rotary_interleaved "
    "rotary_percent no_rope_freq mrope_section window_attn_skip_freq attention_output_gate "
    "softmax_scale attn_logit_softcapping final_logit_softcapping squared_relu quick_geglu "
    "activation_func_clamp_value is_hybrid_model hybrid_layer_pattern moe_router_num_groups "
    "moe_router_group_topk moe_router_topk_scaling_factor "
    // The sizes of latent attention, its indexer, the delta net and Mamba.
    "multi_latent_attention qk_head_dim qk_pos_emb_head_dim attention_latent_norm_epsilon "
    "rotary_scaling_factor dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk "
    "dsa_indexer_rope_interleaved linear_conv_kernel_dim linear_*_head_dim linear_num_*_heads "
    "mamba_state_dim mamba_head_dim mamba_num_groups mamba_num_heads "
    // The tensors show these, and one that has no counterpart is refused by its own name.
    "add_bias_linear add_qkv_bias qk_layernorm moe_ffn_hidden_size moe_layer_freq mtp_num_layers "
    "transformer_impl moe_grouped_gemm moe_use_legacy_grouped_gemm moe_single_grouped_weight "
    "moe_single_grouped_bias hetereogenous_dist_checkpoint linear_attention_freq "
    "moe_router_enable_expert_bias moe_shared_expert_intermediate_size moe_shared_expert_gate "
    "moe_latent_size "
    // These decide the layout of the files, which the readers follow or refuse.
    "tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size "
    "expert_model_parallel_size expert_tensor_parallel_size *tensor_parallel_num_weight_shards "
    "*gtp_weight_remat_size num_layers_in_*_pipeline_stage pipeline_model_parallel_layout "
    "account_for_*_in_pipeline_split params_dtype fp16 bf16 fp8_param fp4_param "
    "first_last_layers_bf16 num_layers_at_*_in_bf16 moe_shared_expert_glu_interleave_size "
    // Code below checks the values of these.
    "moe_router_load_balancing_type activation_func glu_linear_offset rope_type "
    "dsa_indexer_k_norm_epsilon dsa_indexer_scoring_relu ";

/// The settings that leave the function of the weights as it is.
constexpr std::string_view kHarmlessSettings =
    // These have an effect only together with a block that is refused.
    "csa_* gdp_* mhc_* use_fused_mhc mup_width_mult mup_base_* mup_attn_scale_power "
    "moe_shortcut_post_norm moe_shortcut_disable_mtp moe_shortcut_parallel "
    "moe_router_quantile_balancing_* moe_router_qb_num_bins hash_moe_vocab_size "
    "dsa_indexer_skip_topk_offset dsa_indexer_kpool_* "
    // These choose how a block is trained or computed.
    "mtp_* freeze_base_model_for_mtp keep_mtp_in_bf16 gdn_* mamba_*_dtype mamba_kernel_backend "
    "use_mamba_mem_eff_path experimental_attention_variant_loss_scale_func dsa_*loss* "
    "dsa_kernel_backend dsa_reset_indexer_on_load dsa_*_use_quantization dsa_*_dtype "
    "dsa_indexer_k_norm_fp32 "
    "dsa_indexer_rotate_activation moe_shared_expert_overlap moe_router_bias_update_rate "
    // These shape the training, and not the trained model.
    "*init_method *init_method_std init_model_with_meta_device perform_initialization "
    "use_cpu_initialization embedding_min_norm embedding_path moe_use_upcycling "
    "moe_upcycling_granularity *_dropout calculate_per_token_loss qk_clip qk_clip_alpha "
    "qk_clip_threshold moe_*loss_coeff moe_input_jitter_eps moe_*capacity_factor moe_min_capacity "
    "moe_token_dropping moe_token_drop_policy moe_top2_2nd_expert_sampling moe_router_skip_muon "
    "moe_enable_routing_replay *grad_scale_func finalize_model_grads_func "
    // These choose the precision of a computation.
    "fp32_residual_connection apply_query_key_layer_scaling attention_softmax_in_fp32 "
    "embedding_weights_in_fp32 logit_dtype moe_router_dtype pipeline_dtype *autocast* "
    "disable_bf16_reduced_precision_matmul fp8 fp8_* fp4 fp4_* tp_only_amax_red quant_recipe "
    "*kitchen* activation_func_fp8_input_store moe_dispatch_fwd_dtype moe_combine_bwd_dtype "
    "deterministic_mode batch_invariant_* moe_ep_invariant_combine moe_training_matches_inference "
    // These choose kernels.
    "*_fusion attention_backend attn_impl flash_attention_version flash_decode rmsnorm_impl "
    "cross_entropy_* persist_layer_norm memory_efficient_layer_norm fused_single_qkv_rope "
    "fused_residual_rmsnorm use_fused_weighted_squared_relu use_transformer_engine_op_fuser "
    "use_te_* use_grouped_gemm_for_* moe_use_grouped_tensor moe_megakernel_* moe_router_padding_* "
    "moe_pad_* mlp_chunks_for_* mlp_padding_free *cuda_graph* inference_* "
    "use_inference_optimized_layers "
    // These arrange the work and the communication of the ranks.
    "sequence_parallel *context_parallel* tensor_parallel_num_sequence_shards *_cp_layout "
    "linear_cp_mode cp_comm_type max_seqlen_per_dp_cp_rank max_seq_length_per_sample "
    "variable_seq_lengths sequence_packing_scheduler pad_packed_seq_alignment gtp_*remat_nccl_ub "
    "gtp_remat_opt_in_modules tp_comm_* overlap_* ep_overlap_* *_p2p batch_p2p_* "
    "pipeline_model_parallel_comm_backend microbatch_group_size_per_vp_stage *_sync_func "
    "*wgrad_compute wgrad_deferral_limit high_priority_a2a_comm_stream symmetric_ar_type "
    "nccl_all_reduce_for_prefill moe_token_dispatcher_type moe_flex_dispatcher_* moe_*deepep* "
    "moe_*hybridep* moe_ncclep_* moe_virtual_expert_load_balance moe_extended_tp "
    "moe_expert_parallel_size "
    // These save memory.
    "*recompute* num_microbatches_with_partial_activation_checkpoints "
    "distribute_saved_activations *offload* moe_paged_stash* deallocate_pipeline_outputs "
    "clone_scatter_output_in_embedding disable_parameter_transpose_cache "
    // These observe the run.
    "timers barrier_with_L1_time test_mode config_logger_dir log_max_attention_logit "
    "moe_per_layer_logging moe_routing_trace_* ";

/// The settings that are refused if they are switched on.
constexpr std::string_view kRefusedSettings =
    "apply_residual_connection_post_layernorm rotary_seq_len_interpolation_factor "
    "use_alibi_position_embeddings geglu reglu liglu activation_func_tanh_clamp_scale "
    "activation_func_tanh_clamp_scale_linear parallel_attention qk_l2_norm use_mup "
    "dsa_fwd_use_dense_attn moe_router_topk_limited_devices moe_router_force_load_balancing "
    "moe_router_force_biased moe_apply_probs_on_input moe_mlp_glu_interleave_size "
    "moe_use_norm_before_up_proj moe_shortcut_connection moe_num_hash_layers "
    "enable_mhc_connections wide_residual wide_residual_num_streams heterogeneous_block_specs "
    "heterogeneous_layers_config_path ";

/// The settings that are refused unless they have the value that is given here, or none.
constexpr auto kUsualValues = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"moe_router_score_function", "softmax sigmoid"},
    {"softmax_type", "vanilla learnable"},
    {"position_embedding_type", "rope yarn mrope learned_absolute none"},
    {"experimental_attention_variant", "gated_delta_net gdn dsa"},
    {"dsa_indexer_mode", "standard"},
    {"dsa_indexer_topk_freq", "1"},
    {"dsa_indexer_kpool", "1"},
    {"normalization", "LayerNorm RMSNorm"},
    {"low_freq_factor", "1"},
    {"high_freq_factor", "4"},
    {"old_context_len", "8192"},
    {"mup_embedding_mult", "1"},
    {"mup_output_mult", "1"},
    {"mlp_type", "standard"},
});

/// Forks add settings of their own. One with such a name is taken to change a block.
constexpr std::string_view kBlockSettings =
    "moe_* router_* rotary_* rope_* attn_* attention_* qk_* softmax_* sliding_* window_* mlp_* "
    "activation_* glu_* norm_* layernorm_* residual_* embedding_* *logit_* ";

bool is_in_list(const std::string& name, std::string_view globs) {
  return std::ranges::any_of(split(globs, ' '),
                             [&](const std::string& glob) { return matches_glob(glob, name); });
}

/// Gives a text as it is, a number in its shortest form, and a description of any other value.
std::string text_of_setting(Value value) {
  if (value.is(Value::Kind::kString)) return std::string(value.text());
  const bool is_number = value.is(Value::Kind::kInteger) || value.is(Value::Kind::kFloat);
  return is_number ? formatted("{}", value.real()) : value.describe();
}

/// Gives the checkpoint's `args` without the settings that the user has said to ignore.
Settings heeded_args(const Checkpoint& checkpoint) {
  const Settings args = args_of(checkpoint);
  const auto arena = std::make_shared<Arena>();
  Value fields = arena->retain(args.document());
  for (const std::string& name : checkpoint.ignored_settings) {
    if (args.has(name)) fields = arena->with(fields, name, {});
  }
  return {{arena, fields}, args.where()};
}

/// Whether a setting's value is one that a translation can keep. Gives nothing for a setting that
/// is judged only by whether it is switched on.
std::optional<bool> has_usual_value(std::string_view name, Value value, const Architecture& model) {
  const std::string text = text_of_setting(value);
  for (const auto& [key, usual] : kUsualValues) {
    if (key == name) return text.empty() || is_in_list(text, usual);
  }
  if (name == "window_size") return !is_truthy(value) || model.window > 0;
  if (name == "sliding_windows") return are_windows_alike(value, model.window.value_or(0));
  if (name == "swiglu_limits") return std::ranges::none_of(value.items(), is_truthy);
  if (name == "rope_type")
    return text == "rope" || (text == "yarn" && model.has(Feature::kLatentAttention));
  if (name == "glu_linear_offset") return text == (model.has(Feature::kClampedGate) ? "1" : "0");
  if (name == "dsa_indexer_scoring_relu") return is_truthy(value);
  if (name == "dsa_indexer_k_norm_epsilon") return value.real() == 1e-6;
  // The reader of run_config.yaml gives these a text only if no flag stands for what they name.
  if (is_one_of(name, {"activation_func", "model_class"}))
    return !value.is(Value::Kind::kString) ||
           (name != "model_class" && model.has(Feature::kGeluGate));
  if (name != "moe_router_load_balancing_type") return std::nullopt;
  // These routers choose other experts than the top scores give.
  return std::ranges::none_of(
      value.is_sequence() ? value.items() : std::span(&value, 1), [](Value type) {
        return type.is_string("sinkhorn") || type.is_string("quantile_balancing");
      });
}

/// With these, the rows of the gate and of the up projection alternate in blocks. The optimizer
/// saves them so, and whether the weights are saved so too depends on the release.
constexpr std::string_view kInterleavedExperts = "moe_mlp_glu_interleave_size";
constexpr std::string_view kInterleavedSharedExpert = "moe_shared_expert_glu_interleave_size";

}  // namespace

std::vector<std::string> untranslatable_settings(const Checkpoint& checkpoint,
                                                 const Architecture& model) {
  std::vector<std::string> lines;
  for (const std::string& line : model.refused_settings) {
    if (std::ranges::count(checkpoint.ignored_settings, line.substr(0, line.find(' '))) == 0)
      lines.push_back(line);
  }
  const Settings args = heeded_args(checkpoint);
  for (const auto& [key, value] : args.document().root.fields()) {
    const std::string name = text_of_setting(key);
    if (value.is_none()) continue;
    if (const std::optional<bool> is_usual = has_usual_value(name, value, model)) {
      if (!*is_usual) lines.push_back(formatted("{} = {}", name, text_of_setting(value)));
    } else if (is_truthy(value) && is_in_list(name, kRefusedSettings)) {
      lines.push_back(name);
    } else if (is_truthy(value) && is_in_list(name, kBlockSettings) &&
               !is_in_list(name, kMappedSettings) && !is_in_list(name, kHarmlessSettings)) {
      lines.push_back(name + ", which no known release of Megatron has");
    }
  }
  return lines;
}

Message ignore_setting_hint() {
  return message("if you know that a setting had no effect on this model, pass {} with its name",
                 option::kIgnoreSetting);
}

void require_known_weight_layout(const Checkpoint& checkpoint, int64_t tp, int64_t etp) {
  const Settings args = heeded_args(checkpoint);
  for (const char* key : {"gtp_weight_remat_size", "expert_gtp_weight_remat_size"}) {
    if (args.count(key) > 1) {
      throw unsupported(
          "{}: {} is above 1, which cuts and pads the weights in a way that is not known",
          args.where(), key)
          .with_hint("have Megatron load it and save it again without that setting");
    }
  }
  for (const auto& [key, ranks] :
       {std::pair(kInterleavedExperts, etp), std::pair(kInterleavedSharedExpert, tp)}) {
    if (args.is_set(key) && ranks > 1) {
      throw unsupported("{}: with {}, it is not known how linear_fc1 is cut over {} tensor ranks",
                        args.where(), key, ranks)
          .with_hint(ignore_setting_hint());
    }
  }
}

void require_known_optimizer_layout(const Checkpoint& checkpoint) {
  const Settings args = heeded_args(checkpoint);
  const auto refusal = [&](std::string_view setting) {
    return unsupported("{}: with {}, the optimizer's state is laid out in a way that is not known",
                       args.where(), setting)
        .with_cause(Cause::kUnreadableOptimizer);
  };
  for (const std::string_view key : std::to_array<std::string_view>(
           {kInterleavedExperts, kInterleavedSharedExpert, "use_layer_wise_distributed_optimizer",
            "overlap_param_gather_with_optimizer_step"})) {
    if (args.is_set(key)) throw refusal(key);
  }
  if (!is_one_of(args.text("optimizer"), {"", "adam", "sgd", "lion"}))
    throw refusal(formatted("optimizer = {}", args.text("optimizer")));
}

}  // namespace reshard
