#include "models/megatron/args.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"

namespace reshard {
namespace {

/// Each of these changes what the weights compute, mostly without changing a name or a shape.
constexpr auto kObstaclesIfSet =
    std::to_array<std::string_view>({"layernorm_zero_centered_gamma",
                                     "apply_layernorm_1p",
                                     "rotary_interleaved",
                                     "squared_relu",
                                     "quick_geglu",
                                     "geglu",
                                     "reglu",
                                     "liglu",
                                     "apply_residual_connection_post_layernorm",
                                     "no_rope_freq",
                                     "window_attn_skip_freq",
                                     "attention_output_gate",
                                     "multi_latent_attention",
                                     "experimental_attention_variant",
                                     "qk_l2_norm",
                                     "use_mup",
                                     "glu_linear_offset",
                                     "activation_func_clamp_value",
                                     "rotary_seq_len_interpolation_factor",
                                     "mrope_section",
                                     "moe_router_enable_expert_bias",
                                     "moe_router_group_topk",
                                     "moe_apply_probs_on_input",
                                     "moe_mlp_glu_interleave_size",
                                     "moe_shared_expert_intermediate_size",
                                     "moe_latent_size",
                                     "use_alibi_position_embeddings",
                                     "parallel_attention",
                                     "attn_logit_softcapping",
                                     "activation_func_tanh_clamp_scale",
                                     "activation_func_tanh_clamp_scale_linear",
                                     "moe_router_topk_limited_devices",
                                     "moe_router_force_load_balancing",
                                     "moe_router_force_biased",
                                     "moe_shortcut_connection",
                                     "moe_num_hash_layers",
                                     "enable_mhc_connections",
                                     "wide_residual",
                                     "wide_residual_num_streams",
                                     "hybrid_layer_pattern",
                                     "heterogeneous_layers_config_path"});

/// These are harmless with this value, or with none.
constexpr auto kUsualTexts = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"moe_router_score_function", "softmax"},
     {"softmax_type", "vanilla"},
     {"rope_type", "rope"},
     {"activation_func", ""},
     {"model_class", ""}});

constexpr auto kUsualNumbers =
    std::to_array<std::pair<std::string_view, double>>({{"rotary_percent", 1},
                                                        {"moe_router_topk_scaling_factor", 1},
                                                        {"mup_embedding_mult", 1},
                                                        {"mup_output_mult", 1},
                                                        {"low_freq_factor", 1},
                                                        {"high_freq_factor", 4},
                                                        {"old_context_len", 8192}});

/// These routers choose other experts than the top scores give.
void add_balancing_obstacles(const Settings& args, std::vector<std::string>& found) {
  constexpr std::string_view kKey = "moe_router_load_balancing_type";
  const Value given = args.get(kKey);
  for (const Value type : given.is_sequence() ? given.items() : std::span(&given, 1)) {
    if (type.is_string("sinkhorn") || type.is_string("quantile_balancing"))
      found.push_back(formatted("{} = {}", kKey, type.text()));
  }
}

std::vector<std::string> obstacles_in(const Settings& args, bool is_gpt2, int64_t head_size) {
  std::vector<std::string> found;
  for (const std::string_view key : kObstaclesIfSet) {
    if (args.is_set(key)) found.emplace_back(key);
  }
  for (const auto& [key, usual] : kUsualTexts) {
    if (!args.text(key).empty() && args.text(key) != usual)
      found.push_back(formatted("{} = {}", key, args.text(key)));
  }
  for (const auto& [key, usual] : kUsualNumbers) {
    if (const double value = args.number(key).value_or(usual); value != usual)
      found.push_back(formatted("{} = {}", key, value));
  }
  if (const std::optional<double> scale = args.number("softmax_scale");
      scale && std::abs((*scale * std::sqrt(head_size)) - 1) > 1e-9)
    found.push_back(formatted("softmax_scale = {}", *scale));
  const std::string_view positions = args.text("position_embedding_type");
  if (args.has("position_embedding_type") && !is_one_of(positions, {"learned_absolute", "rope"}))
    found.push_back(formatted("position_embedding_type = {}", positions));
  const std::string_view beside = is_gpt2 ? "learned positions" : "rotary positions";
  if ((args.text("normalization") == "RMSNorm") == is_gpt2)
    found.push_back(formatted("normalization = {}, with {}", args.text("normalization"), beside));
  if (args.is_set("swiglu") == is_gpt2)
    found.push_back(formatted("swiglu = {}, with {}", is_gpt2, beside));
  add_balancing_obstacles(args, found);
  return found;
}

/// Up to release 0.19, Megatron's training script records --rope-scaling-factor but never gives it
/// to the model. Only a training run has a seed among its args.
void read_rope_scaling(const Settings& args, Architecture& model) {
  model.rope_scaling = 1;
  if (!args.is_set("use_rope_scaling")) return;
  model.rope_scaling = args.number("rope_scaling_factor").value_or(kDefaultRopeScaling);
  if (args.has("seed") && !args.is_set(kRopeFactorRanKey) &&
      model.rope_scaling != kDefaultRopeScaling)
    model.ignored_rope_scaling = std::exchange(model.rope_scaling, kDefaultRopeScaling);
}

/// Megatron counts the tokens to the left and to the right of the current one.
void read_window(const Settings& args, Architecture& model) {
  model.window = 0;
  if (!args.is_set("window_size")) return;
  const Dims sides = args.get("window_size").dims();
  if (sides.size() == 2 && sides[0] >= 0 && sides[1] == 0) {
    model.window = checked_add(sides[0], 1);
  } else {
    model.obstacles.emplace_back("window_size");
  }
}

void add_positions(const Architecture& model, ArgsEditor& args) {
  args.set_text("position_embedding_type", model.is_gpt2 ? "learned_absolute" : "rope");
  args.set_count("max_position_embeddings", model.max_positions);
  if (model.is_gpt2) return;
  const double base = model.rope_base.value_or(1e4);
  const bool is_whole = base == std::floor(base) && std::abs(base) < 1e15;
  args.set("rotary_base",
           is_whole ? args.arena().integer(static_cast<int64_t>(base)) : args.arena().real(base));
  args.set_number("rotary_percent", 1);
  args.set_flag("use_rope_scaling", model.rope_scaling != 1);
  if (model.rope_scaling != 1) args.set_number("rope_scaling_factor", model.rope_scaling);
  if (const int64_t window = model.window.value_or(0); window > 0)
    args.set("window_size", args.arena().integers({window - 1, 0}, Value::Kind::kTuple));
}

void add_experts(const Architecture& model, const Anatomy& anatomy, ArgsEditor& args) {
  args.set_count("num_experts", anatomy.experts);
  args.set_count("moe_ffn_hidden_size", anatomy.expert_width);
  args.set_count("moe_router_topk", model.experts_per_token);
  args.set_flag("moe_router_pre_softmax", model.normalizes_routing == false);
  Dims has_experts(model.layers, 1);
  for (const int64_t layer : anatomy.dense_layers) has_experts[layer] = 0;
  args.set("moe_layer_freq", anatomy.dense_layers.empty() ? args.arena().integer(1)
                                                          : args.arena().integers(has_experts));
}

}  // namespace

Settings args_of(const Checkpoint& checkpoint) {
  Document args = checkpoint.extra("args").value_or(Document());
  if (!args.root.find("num_attention_heads")) args = {};
  return {std::move(args), formatted("the args of {}", checkpoint.origin.path)};
}

Document portable_args(const Settings& args) {
  const auto is_megatrons = [](Value value) { return value.module_name().starts_with("megatron"); };
  ArgsEditor editor(args.document());
  for (const auto& [key, value] : args.document().root.fields()) {
    if (is_megatrons(value) ||
        (value.is_sequence() && std::ranges::any_of(value.items(), is_megatrons)))
      editor.set(key.text(), {});
  }
  return editor.finish();
}

int64_t query_groups_in(const Settings& args) {
  return args.required_count(args.is_set("group_query_attention") ? "num_query_groups"
                             : args.has("num_key_value_heads")    ? "num_key_value_heads"
                                                                  : "num_attention_heads");
}

Spelling spelling_in(const Settings& args) {
  if (args.text("transformer_impl") != "transformer_engine") return Spelling::kLocal;
  return args.is_set("moe_grouped_gemm") ? Spelling::kGroupedExperts : Spelling::kTransformerEngine;
}

std::optional<int64_t> vocabulary_in(const Settings& args) {
  const std::optional<int64_t> size = args.count("vocab_size");
  const std::optional<int64_t> padded = args.count("padded_vocab_size");
  const std::optional<int64_t> multiple = args.count("make_vocab_size_divisible_by");
  if (!size || !padded || !multiple) return size;
  const int64_t ranks = args.count("tensor_model_parallel_size")
                            .value_or(args.count("model_parallel_size").value_or(1));
  return *size <= *padded && *padded - *size < *multiple * ranks ? size : std::nullopt;
}

std::string_view quantizing_setting(const Settings& args) {
  for (const std::string_view key : {"fp8_param_gather", "fp4_param_gather"}) {
    if (args.is_set(key)) return key;
  }
  return {};
}

bool was_quantized(const Settings& args, const std::string& name, int64_t first_layer) {
  // The linear layers of Transformer Engine are those of the blocks, without the routers.
  const bool is_matrix = name.substr(name.rfind('.') + 1).starts_with("weight") &&
                         (contains(name, ".linear_") || contains(name, "_proj."));
  if (!is_matrix || quantizing_setting(args).empty()) return false;
  const std::optional<Numbered> layer = layer_in(name);
  if (!layer || !args.is_set("first_last_layers_bf16")) return true;
  const auto number = static_cast<double>(first_layer + layer->number);
  return number >= args.number("num_layers_at_start_in_bf16").value_or(1) &&
         number < args.number("num_layers").value_or(0) -
                      args.number("num_layers_at_end_in_bf16").value_or(1);
}

Architecture architecture_in_args(const Settings& args) {
  Architecture model{
      .is_gpt2 = args.text("position_embedding_type") != "rope" &&
                 !args.is_set("use_rotary_position_embeddings"),
      .layers = args.required_count("num_layers"),
      .hidden_size = args.required_count("hidden_size"),
      .heads = args.required_count("num_attention_heads"),
      .query_groups = query_groups_in(args),
      .mlp_width = args.count("ffn_hidden_size"),
      .vocabulary = vocabulary_in(args),
      .max_positions = args.count("max_position_embeddings"),
      .norm_epsilon = args.number(args.has("norm_epsilon") ? "norm_epsilon" : "layernorm_epsilon"),
      .is_tied = !args.is_set("untie_embeddings_and_output_weights"),
      .source = args.where()};
  model.head_size = args.count("kv_channels").value_or(model.hidden_size / model.heads);
  model.obstacles = obstacles_in(args, model.is_gpt2, model.head_size);
  if (model.is_gpt2) {
    model.has_tanh_gelu = args.is_set("bias_gelu_fusion") || args.is_set("openai_gelu");
    if (args.is_set("window_size")) model.obstacles.emplace_back("window_size");
    return model;
  }
  model.rope_base = args.number(args.has("rope_theta") ? "rope_theta" : "rotary_base");
  // Releases from before that setting had a fixed base.
  if (!model.rope_base && !args.document().root.find("rotary_base")) model.rope_base = 1e4;
  read_rope_scaling(args, model);
  read_window(args, model);
  if (args.is_set("num_experts")) {
    model.experts_per_token = args.count("moe_router_topk");
    model.normalizes_routing = !args.is_set("moe_router_pre_softmax");
  }
  return model;
}

Document args_for(const Architecture& architecture, const Anatomy& anatomy) {
  const Architecture& model = architecture;
  ArgsEditor args;
  args.set_count("num_layers", model.layers);
  args.set_count("hidden_size", model.hidden_size);
  args.set_count("ffn_hidden_size", anatomy.mlp_width > 0 ? anatomy.mlp_width : model.mlp_width);
  args.set_count("num_attention_heads", model.heads);
  args.set_flag("group_query_attention", model.query_groups != model.heads);
  args.set_count("num_query_groups", model.query_groups);
  args.set_count("kv_channels", model.head_size);
  args.set_count("vocab_size", anatomy.vocabulary_rows);
  args.set_text("normalization", model.is_gpt2 ? "LayerNorm" : "RMSNorm");
  args.set_number("norm_epsilon", model.norm_epsilon);
  args.set_number("layernorm_epsilon", model.norm_epsilon);
  args.set_flag("swiglu", !model.is_gpt2);
  args.set_flag("add_bias_linear", anatomy.has_bias);
  args.set_flag("add_qkv_bias", anatomy.has_qkv_bias);
  args.set_flag("qk_layernorm", anatomy.has_qk_norm);
  args.set_flag("untie_embeddings_and_output_weights", !model.is_tied);
  add_positions(model, args);
  if (anatomy.experts > 0) add_experts(model, anatomy, args);
  if (model.is_gpt2) {
    args.set_flag("bias_gelu_fusion", model.has_tanh_gelu.value_or(false));
    args.set_text("tokenizer_type", "GPT2BPETokenizer");  // Compared where there is a vocab_file.
  }
  return args.finish();
}

ArgsEditor::ArgsEditor(const Document& args) : fields_(args.root) {
  if (args.arena) arena_->keep(args.arena);
}

void ArgsEditor::set_count(std::string_view key, std::optional<int64_t> count) {
  set(key, count ? arena_->integer(*count) : Value());
}

void ArgsEditor::set_number(std::string_view key, std::optional<double> number) {
  set(key, number ? arena_->real(*number) : Value());
}

Document ArgsEditor::finish() {
  if (fields_.is(Value::Kind::kObject)) return {arena_, fields_};  // Nothing was set.
  const Value object = arena_->object(Object::Made::kByNew, arena_->global("argparse", "Namespace"),
                                      arena_->tuple({}));
  Arena::set_state(object, fields_);
  return {arena_, object};
}

}  // namespace reshard
