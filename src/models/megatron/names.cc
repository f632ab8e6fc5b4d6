#include "models/megatron/names.h"

#include <set>

#include "base/text.h"
#include "models/blocks/blocks.h"
#include "models/blocks/fusion.h"
#include "models/blocks/naming.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr std::string_view kDigits = "0123456789";

/// The number that starts at `at` and is a whole component, or ends the name.
std::optional<Numbered> number_at(std::string_view name, size_t at) {
  const size_t end = std::min(name.find_first_not_of(kDigits, at), name.size());
  const std::optional<int64_t> number = parse_count(name.substr(at, end - at));
  if (!number || *number > INT32_MAX || (end < name.size() && name[end] != '.'))
    return std::nullopt;
  return Numbered{std::string(name.substr(0, at)), *number, std::string(name.substr(end))};
}

int64_t count_numbers(std::span<const Parameter> parameters,
                      std::optional<Numbered> (*find)(std::string_view)) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    if (const auto found = find(parameter.name)) count = std::max(count, found->number + 1);
  }
  return count;
}

/// These lead from the local spelling to Transformer Engine's.
const NameMap kFusedAttentionNorm{{"decoder.layers.#.input_layernorm.@",
                                   "decoder.layers.#.self_attention.linear_qkv.layer_norm_@"}};
const NameMap kFusedMlpNorm{
    {"decoder.layers.#.pre_mlp_layernorm.@", "decoder.layers.#.mlp.linear_fc1.layer_norm_@"}};
const NameMap kGroupedExpertNames{{"decoder.layers.#.mlp.experts.local_experts.#.linear_fc1.@",
                                   "decoder.layers.#.mlp.experts.linear_fc1.@#"},
                                  {"decoder.layers.#.mlp.experts.local_experts.#.linear_fc2.@",
                                   "decoder.layers.#.mlp.experts.linear_fc2.@#"}};

/// A part of a legacy name, and what it is in Megatron core. They apply in turn.
constexpr auto kLegacyParts = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"language_model.encoder.", "decoder."},
    {"language_model.transformer.", "decoder."},
    {"language_model.", ""},
    {".final_norm.", ".final_layernorm."},
    {".input_norm.", ".input_layernorm."},
    {".post_attention_norm.", ".pre_mlp_layernorm."},
    {".post_attention_layernorm.", ".pre_mlp_layernorm."},
    {".attention.", ".self_attention."},
    {".self_attention.query_key_value.", ".self_attention.linear_qkv."},
    {".self_attention.dense.", ".self_attention.linear_proj."},
    {".dense_h_to_4h.", ".linear_fc1."},
    {".dense_4h_to_h.", ".linear_fc2."},
});

/// Fuses the norm of each layer that has the module called `host`.
void fuse_norms(std::vector<Parameter>& parameters, const NameMap& map, std::string_view host) {
  std::set<int64_t> hosts;
  for (const Parameter& parameter : parameters) {
    const std::optional<Numbered> layer = layer_in(parameter.name);
    if (layer && layer->suffix.starts_with(host)) hosts.insert(layer->number);
  }
  for (Parameter& parameter : parameters) {
    const std::optional<Numbered> layer = layer_in(parameter.name);
    if (layer && hosts.contains(layer->number))
      parameter.name = map.forward(parameter.name).value_or(parameter.name);
  }
}

/// The row of the table of blocks that a parameter belongs to.
struct Row {
  int64_t block = 0;
  int64_t module = 0;
  /// False if the parameter lies deeper than in the module itself, as an adapter's does.
  bool is_direct = false;
};

std::optional<Row> row_of(const std::string& name) {
  const std::optional<Numbered> layer = layer_in(name);
  const std::string path = (layer ? layer->suffix : "." + name) + ".";
  for (int64_t index = 0; index < std::ssize(all_blocks()); ++index) {
    const Block& block = all_blocks()[index];
    if (block.is_in_layers() != layer.has_value() ||
        !path.substr(1).starts_with(block.megatron_prefix))
      continue;
    for (int64_t module = 0; module < std::ssize(block.modules); ++module) {
      const std::string part = formatted(".{}.", block.modules[module].name);
      const size_t at = path.find(part);
      // Only an expert has a further name between its block and its module.
      if (at == std::string::npos ||
          (at != block.megatron_prefix.size() && block.place != Place::kEachExpert))
        continue;
      return Row{index, module, std::ranges::count(path.substr(at + part.size()), '.') <= 1};
    }
  }
  return std::nullopt;
}

/// Sorts a parameter that the table lacks to the end of its layer, or beside the output layer.
std::array<int64_t, 7> registration_key(const std::string& name) {
  const Row row = row_of(name).value_or(Row{.block = std::ssize(all_blocks()) - 1});
  const std::optional<Numbered> layer = layer_in(name);
  const int64_t outer = all_blocks()[row.block].place == Place::kBeforeLayers ? -1 : INT64_MAX;
  const int64_t expert = expert_in(name).value_or(Numbered()).number;
  // Grouped experts share their modules, and a fused norm comes before its linear layer's weight.
  return {layer ? layer->number : outer,
          row.block,
          contains(name, ".local_experts.") ? expert : 0,
          row.module,
          contains(name, ".layer_norm_") ? 0 : 1,
          expert,
          contains(name.substr(name.rfind('.') + 1), "bias") ? 1 : 0};
}

}  // namespace

std::optional<Numbered> layer_in(std::string_view name) {
  for (const std::string_view stack :
       {"decoder.layers.", "encoder.layers.", "language_model.encoder.layers.",
        "language_model.transformer.layers.", "language_model.decoder.layers."}) {
    if (name.starts_with(stack)) return number_at(name, stack.size());
  }
  return std::nullopt;
}

std::optional<Numbered> expert_in(std::string_view name) {
  constexpr std::string_view kList = ".local_experts.";
  if (const size_t at = name.find(kList); at != std::string::npos)
    return number_at(name, at + kList.size());
  if (!contains(name, ".experts.linear_fc")) return std::nullopt;
  return number_at(name, name.find_last_not_of(kDigits) + 1);
}

bool is_of_experts(std::string_view name) { return contains(name, ".experts."); }

bool is_word_embedding(std::string_view name) {
  return ends_in_component(name, "embedding.word_embeddings.weight");
}

bool is_output_layer(std::string_view name) {
  return ends_in_component(name, "output_layer.weight") ||
         name == "word_embeddings_for_head.weight";
}

bool is_final_norm(std::string_view name) {
  return contains(name, ".final_layernorm.") || contains(name, ".final_norm.");
}

bool is_trainable(const Parameter& parameter) {
  return parameter.weight && is_floating(parameter.weight->dtype()) &&
         !is_one_of(parameter.name.substr(parameter.name.rfind('.') + 1),
                    {"inv_freq", "expert_bias", "local_tokens_per_expert"});
}

int64_t count_layers(std::span<const Parameter> parameters) {
  return count_numbers(parameters, layer_in);
}

int64_t count_experts(std::span<const Parameter> parameters) {
  return count_numbers(parameters, expert_in);
}

Spelling spelling_of(std::span<const Parameter> parameters) {
  const auto has = [&](std::string_view part) {
    return std::ranges::any_of(parameters,
                               [&](const Parameter& one) { return contains(one.name, part); });
  };
  if (has(".query_key_value.")) return Spelling::kLegacy;
  if (has(".experts.linear_fc1.weight0")) return Spelling::kGroupedExperts;
  return has(".layer_norm_weight") ? Spelling::kTransformerEngine : Spelling::kLocal;
}

void spell_as_local(std::vector<Parameter>& parameters) {
  const bool is_legacy = spelling_of(parameters) == Spelling::kLegacy;
  for (Parameter& parameter : parameters) {
    std::string& name = parameter.name;
    for (const auto& [legacy, core] : kLegacyParts) {
      if (is_legacy) name = replaced(name, legacy, core);
    }
    for (const NameMap* map : {&kFusedAttentionNorm, &kFusedMlpNorm, &kGroupedExpertNames})
      name = map->backward(name).value_or(name);
  }
}

void spell_as(Spelling spelling, std::vector<Parameter>& parameters) {
  if (spelling == Spelling::kLocal) return;
  fuse_norms(parameters, kFusedAttentionNorm, ".self_attention.linear_qkv.");
  fuse_norms(parameters, kFusedMlpNorm, ".mlp.linear_fc1.");
  if (spelling != Spelling::kGroupedExperts) return;
  for (Parameter& parameter : parameters)
    parameter.name = kGroupedExpertNames.forward(parameter.name).value_or(parameter.name);
}

void spell_as_stored(Spelling spelling, std::vector<Parameter>& parameters) {
  fuse_norms(parameters, kFusedAttentionNorm, ".self_attention.linear_qkv.");
  fuse_norms(parameters, kFusedMlpNorm,
             spelling == Spelling::kLocal ? ".mlp." : ".mlp.linear_fc1.");
}

void modernize_qkv(std::vector<Parameter>& parameters, double version, int64_t heads) {
  for (Parameter& parameter : parameters) {
    if (version >= 2 || !contains(parameter.name, ".query_key_value.")) continue;
    const Dims& shape = shape_of(parameter);
    const int64_t head_size = shape.empty() ? 0 : shape[0] / 3 / heads;
    parameter = version == 0 ? with_rows_permuted(parameter, {3, heads, head_size}, {1, 0, 2})
                             : with_rows_permuted(parameter, {heads, head_size, 3}, {0, 2, 1});
  }
}

std::vector<std::string> modules_with_state(const std::string& name, Spelling spelling) {
  const size_t dot = name.rfind('.');
  if (spelling == Spelling::kLegacy || dot == std::string::npos ||
      !name.substr(dot).starts_with(".weight"))
    return {};
  const std::string module = name.substr(0, dot);
  const bool is_linear = contains(module.substr(module.rfind('.') + 1), "linear_");
  if (spelling == Spelling::kLocal)
    return is_linear ? std::vector{module} : std::vector<std::string>();
  if (module.ends_with(".linear_qkv"))
    return {module, replaced(module, "linear_qkv", "core_attention")};
  return is_linear || module.ends_with("layernorm") ? std::vector{module}
                                                    : std::vector<std::string>();
}

bool has_known_position(const std::string& name) { return row_of(name).value_or(Row()).is_direct; }

bool has_known_spellings(const std::string& name) {
  if (!contains(name, ".layers.")) return true;
  constexpr auto kOtherBlocks = std::to_array<std::string_view>(
      {".mixer.", ".in_proj.", ".linear_kv_down_proj.", ".linear_kv_up_proj."});
  return name.starts_with("decoder.layers.") &&
         std::ranges::none_of(kOtherBlocks, std::bind_front(contains, name));
}

void sort_as_registered(std::vector<Parameter>& parameters) {
  std::vector<std::pair<std::array<int64_t, 7>, size_t>> order;
  for (const Parameter& parameter : parameters)
    order.emplace_back(registration_key(parameter.name), order.size());
  std::ranges::sort(order);
  std::vector<Parameter> unsorted = std::exchange(parameters, {});
  for (const auto& [key, position] : order) parameters.push_back(std::move(unsorted[position]));
}

}  // namespace reshard
