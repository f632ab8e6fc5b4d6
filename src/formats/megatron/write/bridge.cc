// Megatron-Bridge loads torch_dist, and takes from two further files what Megatron has in `args`.
#include "base/text.h"
#include "containers/yaml.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/write/job.h"
#include "formats/megatron/write/write.h"
#include "models/families/choice.h"
#include "models/megatron/model_args.h"
#include "models/megatron/run_config.h"

namespace reshard {
namespace {

/// The settings of `args` that say how the ranks share the model.
constexpr std::string_view kLayoutSettings =
    "tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size "
    "expert_model_parallel_size expert_tensor_parallel_size decoder_first_pipeline_num_layers "
    "decoder_last_pipeline_num_layers pipeline_model_parallel_layout sequence_parallel "
    "account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split "
    "hybrid_layer_pattern mtp_num_layers bf16 fp16";

/// The other settings that Bridge's classes for models have fields for.
constexpr std::string_view kModelSettings =
    "num_layers hidden_size ffn_hidden_size max_position_embeddings normalization "
    "make_vocab_size_divisible_by position_embedding_type add_bias_linear add_qkv_bias "
    "num_attention_heads kv_channels qk_layernorm attention_output_gate softmax_type softmax_scale "
    "window_size window_attn_skip_freq no_rope_freq rotary_base rotary_percent rotary_interleaved "
    "use_rope_scaling rope_scaling_factor glu_linear_offset activation_func_clamp_value "
    "experimental_attention_variant dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk "
    "dsa_indexer_rope_interleaved dsa_indexer_k_norm_epsilon linear_attention_freq "
    "linear_num_key_heads linear_key_head_dim linear_num_value_heads linear_value_head_dim "
    "linear_conv_kernel_dim mamba_num_groups mamba_state_dim mamba_num_heads mamba_head_dim "
    "num_experts moe_ffn_hidden_size moe_latent_size moe_layer_freq moe_grouped_gemm "
    "moe_shared_expert_intermediate_size moe_shared_expert_gate moe_router_topk "
    "moe_router_pre_softmax moe_router_score_function moe_router_enable_expert_bias "
    "moe_router_topk_scaling_factor moe_router_num_groups moe_router_group_topk transformer_impl";
constexpr std::string_view kLatentSettings =
    "multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim "
    "attention_latent_norm_epsilon rope_type rotary_scaling_factor mscale mscale_all_dim beta_fast "
    "beta_slow original_max_position_embeddings";

/// Fills the `model` section of a run_config.yaml.
class ModelSection {
 public:
  ModelSection(const Checkpoint& model, Value start, Arena& arena)
      : model_(model), args_(args_of(model)), arena_(arena), fields_(start) {}

  Value with_layout() && {
    // Newer releases have the degrees in a section within.
    const Value outer = fields_;
    const bool is_nested = outer.get("transformer").is_mapping();
    if (is_nested) fields_ = outer.at("transformer");
    copy(kLayoutSettings);
    if (args_.has("params_dtype"))
      set("params_dtype", named(formatted("torch.{}", args_.get("params_dtype").type_name())));
    if (!is_nested) return fields_;
    // The section around it repeats the pattern.
    const Value inner = std::exchange(fields_, outer);
    if (outer.find("hybrid_layer_pattern")) copy("hybrid_layer_pattern");
    return arena_.with(fields_, "transformer", inner);
  }

  /// Returns false for a model that only a class of its own can build.
  bool describe() {
    const Architecture model = architecture_in_args(args_);
    const bool is_hybrid = !hybrid_pattern_in(args_).empty();
    const bool is_latent = model.has(Feature::kLatentAttention);
    const bool is_plain = !needs_own_class(model) && !(is_hybrid && is_latent);
    if (is_plain) {
      set("_target_",
          arena_.string(is_hybrid
                            ? "megatron.bridge.models.hybrid.hybrid_provider.HybridModelProvider"
                        : is_latent ? "megatron.bridge.models.mla_provider.MLAModelProvider"
                                    : "megatron.bridge.models.gpt_provider.GPTModelProvider"));
    }
    copy(kModelSettings);
    if (is_latent) copy(kLatentSettings);
    if (!is_latent && model.yarn_factor != 1) describe_yarn(model);
    set("num_query_groups", arena_.integer(model.query_groups));
    if (model.norm_epsilon) set("layernorm_epsilon", arena_.real(*model.norm_epsilon));
    if (model.rope_scaling > 1) set("rope_scaling_factor", arena_.real(*model.rope_scaling));
    set("layernorm_zero_centered_gamma", Arena::boolean(model.has(Feature::kZeroCentredNorms)));
    set("share_embeddings_and_output_weights", Arena::boolean(model.is_tied));
    set("vocab_size",
        arena_.integer(model.vocabulary.value_or(args_.count("padded_vocab_size").value_or(0))));
    set("should_pad_vocab", Arena::boolean(model.vocabulary.has_value()));
    set("gated_linear_unit", Arena::boolean(model.has(Feature::kGatedMlp)));
    set("activation_func", named(activation_of(model)));
    if (!is_hybrid) describe_layers();
    return is_plain;
  }

 private:
  void set(std::string_view key, Value value) { fields_ = arena_.with(fields_, key, value); }

  /// Stands for a function or a dtype itself, and not for a call of it.
  Value named(std::string_view name) {
    return arena_.dict({{"_call_", Arena::boolean(false)}, {"_target_", arena_.string(name)}});
  }

  /// A setting that is None is copied only over one that the section has.
  void copy(std::string_view settings) {
    for (const std::string& key : split(settings, ' ')) {
      const std::string_view field = config_field_for(key);
      const Value value = args_.get(key);
      const bool is_object = value.is(Value::Kind::kObject) || fields_.get(field).is_mapping();
      if (!is_object &&
          (!value.is_none() || (args_.document().root.find(key) && fields_.find(field))))
        set(field, value);
    }
  }

  bool needs_own_class(const Architecture& model) const {
    const std::vector<Parameter>& parameters = model_.parameters;
    const auto is_wide_norm = [&](const Parameter& one) {
      return one.name.ends_with(".k_layernorm.weight") &&
             one.weight->shape().back() != model.head_size;
    };
    return model.has(Feature::kScaledEmbedding) || has_name_with(parameters, ".post_layernorm.") ||
           std::ranges::any_of(parameters, is_of_tower, &Parameter::name) ||
           std::ranges::any_of(parameters, is_wide_norm) || !args_.text("model_class").empty();
  }

  static std::string_view activation_of(const Architecture& model) {
    if (model.has(Feature::kSquaredRelu)) return "megatron.core.activations.squared_relu";
    if (model.has(Feature::kGeluGate)) return "megatron.core.activations.fast_gelu";
    if (model.has(Feature::kClampedGate))
      return "megatron.core.fusions.fused_bias_geglu.quick_gelu";
    if (model.has(Feature::kGatedMlp)) return "torch.nn.functional.silu";
    return model.has_tanh_gelu == true ? "megatron.core.activations.fast_gelu"
                                       : "torch.nn.functional.gelu";
  }

  void describe_yarn(const Architecture& model) {
    for (const auto& [key, number] : {std::pair("yarn_rotary_scaling_factor", model.yarn_factor),
                                      {"yarn_beta_fast", model.yarn_beta_fast},
                                      {"yarn_beta_slow", model.yarn_beta_slow},
                                      {"yarn_mscale", model.yarn_mscale},
                                      {"yarn_mscale_all_dim", model.yarn_mscale_all_dim}})
      set(key, arena_.real(number.value_or(0)));
    set("yarn_original_max_position_embeddings",
        arena_.integer(static_cast<int64_t>(model.yarn_positions.value_or(0))));
    set("yarn_correction_range_round_to_int", Arena::boolean(!model.has(Feature::kUnroundedYarn)));
  }

  /// Bridge's default has all layers alike, with plain attention.
  void describe_layers() {
    const bool is_local = spelling_in(args_) == Spelling::kLocal;
    if (args_.is_set("experimental_attention_variant")) {
      set("transformer_layer_spec",
          named("megatron.core.models.gpt.experimental_attention_variant_module_specs."
                "get_transformer_block_with_experimental_attention_variant_spec"));
    } else if (args_.is_set("num_experts") || args_.is_set("multi_latent_attention")) {
      // Megatron's own layers would put a norm before queries that are not compressed.
      const char* builder =
          args_.is_set("multi_latent_attention") && !args_.has("q_lora_rank")
              ? "megatron.bridge.models.deepseek.attention.get_deepseek_decoder_block_spec"
              : "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec";
      set("transformer_layer_spec",
          arena_.dict({{"_target_", arena_.string(builder)},
                       {"_partial_", Arena::boolean(true)},
                       {"use_transformer_engine", Arena::boolean(!is_local)},
                       {"normalization", args_.get("normalization")}}));
    } else if (is_local) {
      set("transformer_layer_spec", named("megatron.bridge.models.gpt_provider.local_layer_spec"));
    }
  }

  const Checkpoint& model_;
  Settings args_;
  Arena& arena_;
  Value fields_;
};

/// The job's file will describe the output, so it must be of the same model.
void require_same_model_as(const Checkpoint& job, const Checkpoint& model) {
  if (!job.templates.contains(kRunConfigName) || !describes_model(args_of(job))) return;
  Architecture own = architecture_in_args(args_of(model));
  Architecture other = architecture_in_args(args_of(job));
  own.source = "the source";
  other.source = "the job";
  const Discrepancies found = differences(own, other);
  if (const std::vector<std::string> lines = heeded(found, model.ignored_settings);
      !lines.empty()) {
    throw usage_error("{}: its {} describes another model:", job.origin.path, kRunConfigName)
        .with_details(lines)
        .with_hint(hint_for(found, own));
  }
}

/// Starts from the file of the new job or of the source, if one of them has it.
std::string run_config_for(const Checkpoint& model, const Checkpoint* job, Notes& notes) {
  Arena arena;
  Value root;
  for (const Checkpoint* owner : {&model, job}) {
    if (owner != nullptr && owner->templates.contains(kRunConfigName))
      root = arena.retain(owner->templates.at(kRunConfigName));
  }
  ModelSection section(model, root.get("model"), arena);
  if (root.is_none() && !section.describe()) {
    notes.add(
        message("{} names no class for this model, which only a training job can do without; "
                "{} with a save of Bridge takes that from there",
                kRunConfigName, option::kLike));
  }
  root = arena.with(root, "model", std::move(section).with_layout());
  Value saving = root.get("checkpoint");
  saving = arena.with(saving, "ckpt_format", arena.string("torch_dist"));
  for (const auto& [key, flag] : {std::pair("save_optim", model.optimizer.has_value()),
                                  {"save_rng", false},
                                  {"fully_parallel_save", true},
                                  {"dist_ckpt_optim_fully_reshardable", true}})
    saving = arena.with(saving, key, Arena::boolean(flag));
  return reading(kRunConfigName, [&] { return to_yaml(arena.with(root, "checkpoint", saving)); });
}

}  // namespace

WritePlan write_megatron_bridge(const Checkpoint& checkpoint, const WriteOptions& options) {
  if (!describes_model(args_of(checkpoint))) {
    throw ambiguous("{}: nothing beside the weights describes the model, as {} must",
                    checkpoint.origin.path, kRunConfigName)
        .with_hint(message("pass {} with a folder that has the model's Hugging Face config.json",
                           option::kLike));
  }
  if (const Checkpoint* job = job_in(options)) require_same_model_as(*job, checkpoint);
  WriteOptions own = options;
  // These are the layers of all of Bridge's recipes.
  if (!own.names && job_in(own) == nullptr && !args_of(checkpoint).has("transformer_impl"))
    own.names = LayerNames::kGroupedExperts;
  WritePlan result;
  Checkpoint source = checkpoint;
  source.templates.erase(kMadeArgsTemplate);  // Bridge takes no flags.
  const MegatronTarget target =
      prepare_for_megatron(std::move(source), own, /*is_dist=*/true, result.notes);
  const Checkpoint& model = target.model;
  // Bridge numbers imported weights as iteration 0.
  const std::string folder = replaced(iteration_folder(model), "release", "iter_0000000");
  plan_torch_dist(target, own, folder, result);
  add_model_files(model, result);
  std::vector<Output>& outputs = result.plan.outputs;
  outputs.push_back(Output::of_text(Path(folder) / kRunConfigName,
                                    run_config_for(model, job_in(own), result.notes)));
  outputs.push_back(train_state_file(model, Path(folder) / kTrainStateName));
  outputs.push_back(train_state_file(model, kLatestTrainStateName));
  outputs.push_back(Output::of_text(
      kTrackerName, std::to_string(parse_count(replaced(folder, "iter_", "")).value_or(0))));
  return result;
}

}  // namespace reshard
