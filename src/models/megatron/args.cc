#include "models/megatron/args.h"

#include "base/text.h"

namespace reshard {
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

std::string_view hybrid_pattern_in(const Settings& args) {
  const std::string_view pattern = args.text(
      args.is_set("hybrid_layer_pattern") ? "hybrid_layer_pattern" : "hybrid_override_pattern");
  return pattern.substr(0, pattern.find('/'));
}

int64_t query_groups_in(const Settings& args) {
  if (args.is_set("multi_latent_attention")) return args.required_count("num_attention_heads");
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

void mark_frozen(std::span<Parameter> parameters, const Settings& args) {
  // An indexer learns only from a loss of its own.
  if (!args.has("dsa_indexer_topk") || args.is_set("dsa_indexer_loss_coeff")) return;
  for (Parameter& parameter : parameters) {
    if (contains(parameter.name, ".indexer.")) parameter.kind = Parameter::Kind::kFrozen;
  }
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

Document ArgsEditor::finish() {
  if (fields_.is(Value::Kind::kObject)) return {arena_, fields_};  // Nothing was set.
  const Value object = arena_->object(Object::Made::kByNew, arena_->global("argparse", "Namespace"),
                                      arena_->tuple({}));
  Arena::set_state(object, fields_);
  return {arena_, object};
}

}  // namespace reshard
