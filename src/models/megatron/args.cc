#include "models/megatron/args.h"

#include <cmath>

#include "base/text.h"

namespace reshard {
namespace {

/// The sizes that `args` and an architecture hold alike.
constexpr auto kArgsSizes = std::to_array<std::pair<std::string_view, Size>>({
    {"num_layers", &Architecture::layers},
    {"hidden_size", &Architecture::hidden_size},
    {"ffn_hidden_size", &Architecture::mlp_width},
    {"num_attention_heads", &Architecture::heads},
    {"kv_channels", &Architecture::head_size},
    {"max_position_embeddings", &Architecture::max_positions},
});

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

/// Megatron counts the tokens to the left and to the right of the current one. This gives zero for
/// no window, and for one that looks to the right, which is then refused as a setting.
int64_t window_in(const Settings& args) {
  const Dims sides = args.is_set("window_size") ? args.get("window_size").dims() : Dims();
  return sides.size() == 2 && sides[0] >= 0 && sides[1] == 0 ? checked_add(sides[0], 1) : 0;
}

void write_rotary_args(const Architecture& model, ArgsEditor& args) {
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

void write_expert_args(const Architecture& model, ArgsEditor& args) {
  args.set_count("num_experts", model.experts);
  args.set_count("moe_ffn_hidden_size", model.expert_width);
  args.set_count("moe_router_topk", model.experts_per_token);
  args.set_flag("moe_router_pre_softmax", model.has(Feature::kSoftmaxBeforeTopK));
  Dims has_experts(model.layers, 1);
  for (const int64_t layer : model.dense_layers) has_experts[layer] = 0;
  args.set("moe_layer_freq", model.dense_layers.empty() ? args.arena().integer(1)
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
  using enum Feature;
  const bool is_rotary = args.text("position_embedding_type") == "rope" ||
                         args.is_set("use_rotary_position_embeddings");
  Architecture model{
      .features = {is_rotary ? kRotaryPositions : kLearnedPositions,
                   args.text("normalization") == "RMSNorm" ? kRmsNorm : kLayerNorm,
                   args.is_set("swiglu") ? kGatedMlp : kPlainMlp},
      .query_groups = query_groups_in(args),
      .vocabulary = vocabulary_in(args),
      .norm_epsilon = args.number(args.has("norm_epsilon") ? "norm_epsilon" : "layernorm_epsilon"),
      .is_tied = !args.is_set("untie_embeddings_and_output_weights"),
      .source = args.where()};
  for (const char* key : {"num_layers", "hidden_size", "num_attention_heads"})
    args.required_count(key);
  for (const auto& [key, size] : kArgsSizes) model.*size = args.count(key).value_or(0);
  if (model.head_size == 0) model.head_size = model.hidden_size / model.heads;
  if (model.has(kPlainMlp))
    model.has_tanh_gelu = args.is_set("bias_gelu_fusion") || args.is_set("openai_gelu");
  if (!is_rotary) return model;
  model.rope_base = args.number(args.has("rope_theta") ? "rope_theta" : "rotary_base");
  // Releases from before that setting had a fixed base.
  if (!model.rope_base && !args.document().root.find("rotary_base")) model.rope_base = 1e4;
  read_rope_scaling(args, model);
  model.window = window_in(args);
  if (args.is_set("num_experts")) {
    model.experts_per_token = args.count("moe_router_topk").value_or(0);
    model.features.set(kSoftmaxBeforeTopK, args.is_set("moe_router_pre_softmax"));
  }
  return model;
}

Document args_for(const Architecture& model) {
  using enum Feature;
  ArgsEditor args;
  for (const auto& [key, size] : kArgsSizes)
    args.set_count(key, model.*size > 0 ? std::optional(model.*size) : std::nullopt);
  args.set_flag("group_query_attention", model.has(kGroupedQueries));
  args.set_count("num_query_groups", model.query_groups);
  args.set_count("vocab_size", model.vocabulary_rows);
  args.set_text("normalization", model.has(kRmsNorm) ? "RMSNorm" : "LayerNorm");
  args.set_number("norm_epsilon", model.norm_epsilon);
  args.set_number("layernorm_epsilon", model.norm_epsilon);
  args.set_flag("swiglu", model.has(kGatedMlp));
  args.set_flag("add_bias_linear", model.has(kLinearBias));
  args.set_flag("add_qkv_bias", model.features.has_any({kLinearBias, kQkvBias}));
  args.set_flag("qk_layernorm", model.has(kQkNorm));
  args.set_flag("untie_embeddings_and_output_weights", !model.is_tied);
  args.set_text("position_embedding_type",
                model.has(kRotaryPositions) ? "rope" : "learned_absolute");
  if (model.has(kRotaryPositions)) write_rotary_args(model, args);
  if (model.has(kExperts)) write_expert_args(model, args);
  if (model.has(kPlainMlp)) {
    args.set_flag("bias_gelu_fusion", model.has_tanh_gelu.value_or(false));
    // Megatron compares this on loading if the job has a vocab_file.
    args.set_text("tokenizer_type", "GPT2BPETokenizer");
  }
  return args.finish();
}

Document ArgsEditor::finish() {
  if (fields_.is(Value::Kind::kObject)) return {arena_, fields_};  // Nothing was set.
  const Value object = arena_->object(Object::Made::kByNew, arena_->global("argparse", "Namespace"),
                                      arena_->tuple({}));
  Arena::set_state(object, fields_);
  return {arena_, object};
}

}  // namespace reshard
