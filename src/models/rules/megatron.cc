#include <unordered_map>

#include "base/text.h"
#include "models/blocks/blocks.h"
#include "models/megatron/args.h"
#include "models/megatron/sections.h"
#include "models/rules/builtin.h"
#include "models/rules/parts.h"
#include "state/parameters.h"

namespace reshard {
namespace {

/// A rule that gets this number of sections is dropped.
constexpr size_t kUnknownSections = 0;

/// Gives a glob for a module that also matches it in cross attention, a tower or an MTP layer.
std::string glob_of(const Block& block, const Module& module) {
  std::string name = replaced(block.megatron_name(module.name), "#", "*");
  if (contains(name, ".linear_")) name = replaced(name, "self_attention.", ".");
  return "*" + replaced(name, "embedding.", "");
}

/// Gives the rules for a module in the table of blocks. `glob` has a '@' as its name does.
Rules rules_of(const Module& module, const std::string& glob, size_t mlp_sections) {
  const std::string weight = replaced(glob, "@", "weight");
  const std::string bias = replaced(glob, "@", "bias");
  const Globs both = weight == bias ? Globs{weight} : Globs{weight, bias};
  // Each rank holds whole groups, so a module that has groups is cut as one section.
  const bool has_sections = module.projections.size() > 1 && module.groups == nullptr;
  switch (module.split) {
    case Split::kColumns: return {{both, {0, Dims(has_sections ? mlp_sections : 1, 1)}}};
    case Split::kRows: return {{{weight}, {.axis = 1}}, replicated({bias})};
    case Split::kReplicated: return {replicated(both)};
    case Split::kUndeclared: break;
  }
  return {};
}

/// Experts that share one tensor have no rule, as they are cut in ways of their own.
Rules megatron_core_rules(size_t mlp_sections) {
  Rules rules;
  // The experts come first, since most tensors of a large model are theirs.
  for (const bool is_of_experts : {true, false}) {
    for (const Block& block : all_blocks()) {
      if ((block.place == Place::kEachExpert) != is_of_experts) continue;
      for (const Module& module : block.modules) {
        if (!contains(module.name, "layernorm."))
          append(rules, rules_of(module, glob_of(block, module), mlp_sections));
        // Grouped experts share a module, in which each has a numbered weight and bias.
        if (is_of_experts)
          append(rules,
                 rules_of(module, formatted("*.experts.{}[0-9]*", module.name), mlp_sections));
      }
    }
  }
  rules.push_back(
      replicated({"*layernorm.*", "*.layer_norm_weight", "*.layer_norm_bias", "*.inv_freq"}));
  return rules;
}

/// The length of an axis of the first weight whose name ends in `ending`, or zero.
int64_t first_length(std::span<const Parameter> parameters, std::string_view ending, size_t axis) {
  for (const Parameter& one : parameters) {
    if (one.weight && axis < one.weight->rank() && one.name.ends_with(ending) &&
        !is_of_tower(one.name))
      return one.weight->shape()[axis];
  }
  return 0;
}

/// The local layers cut the down projections of latent attention, and so did Transformer Engine's
/// in early releases. Today each of its ranks has them whole. A rank's share may show which it is.
Rules down_projection_rules(std::span<const Parameter> parameters, bool is_share) {
  const int64_t keys = first_length(parameters, ".linear_kv_down_proj.weight", 0);
  if (keys == 0) return {};
  const int64_t queries = first_length(parameters, ".linear_q_down_proj.weight", 0);
  bool is_cut =
      spelling_of(parameters) == Spelling::kLocal && !has_name_with(parameters, ".indexer.");
  if (is_share && queries > 0) {
    is_cut = queries < first_length(parameters, ".linear_q_up_proj.weight", 1);
  } else if (keys <= first_length(parameters, ".linear_kv_up_proj.weight", 1)) {
    is_cut = true;
  }
  Rule rule = columns({"*.linear_q_down_proj", "*.linear_kv_down_proj"});
  if (!is_cut) rule.cut = {};
  return {rule};
}

/// A norm over all heads is as long as the heads of its rank, and so is cut like them. With one
/// head on a rank it looks like a norm for each head, and the ranks must then show that theirs are
/// equal.
Rules wide_norm_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters) {
  const int64_t length = first_length(parameters, ".self_attention.q_layernorm.weight", 0);
  const int64_t of_keys = first_length(parameters, ".self_attention.k_layernorm.weight", 0);
  if (of_keys == 0 || length != first_length(parameters, ".self_attention.linear_proj.weight", 1) ||
      length == args_of(checkpoint).count("kv_channels").value_or(of_keys))
    return {};
  return {columns({"*.self_attention.q_layernorm", "*.self_attention.k_layernorm"})};
}

/// The towers of Qwen's models in Megatron-Bridge. Their layers have the rules of all others.
Rules tower_rules(std::span<const Parameter> parameters) {
  if (!has_name_with(parameters, "merger.")) return {};
  Rules rules{replicated({"visual.*", "vision_model.patch_embed.*", "vision_model.pos_embed.*",
                          "vision_model.*.patch_norm.*"}),
              columns({"vision_model.*.linear_fc1"})};
  add_rows(rules, {"vision_model.*.linear_fc2"});
  return rules;
}

Rules megatron_legacy_rules(std::optional<double> version, size_t mlp_sections) {
  const size_t qkv_sections = !version ? kUnknownSections : *version == 0 ? 3 : 1;
  Rules rules{
      columns({"*.query_key_value"}, qkv_sections), columns({"*.dense_h_to_4h"}, mlp_sections),
      replicated({"*layernorm.*", "*.input_norm.*", "*.post_attention_norm.*", "*.final_norm.*",
                  "*position_embeddings.weight", "*tokentype_embeddings.weight", "*.inv_freq",
                  "*.deepspeed_moe.gate.*", "*.mlp.coefficient.*"})};
  add_rows(rules, {"*attention.dense", "*.dense_4h_to_h"});
  return rules;
}

/// The names of the MLPs' first matrices, by the number of their sections. That is two if the
/// matrix holds a gate as well, which only the second matrix shows.
std::map<size_t, Globs> mlps_by_sections(std::span<const Parameter> parameters) {
  std::unordered_map<std::string_view, const Dims*> matrices;
  for (const Parameter& one : parameters) {
    if (one.weight && one.weight->rank() == 2) matrices.emplace(one.name, &one.weight->shape());
  }
  std::map<size_t, Globs> mlps;
  for (const Parameter& first : parameters) {
    const std::string name =
        replaced(replaced(first.name, "linear_fc1.weight", "linear_fc2.weight"),
                 "dense_h_to_4h.weight", "dense_4h_to_h.weight");
    if (name == first.name || !matrices.contains(name) || !matrices.contains(first.name)) continue;
    const int64_t width = matrices.at(name)->at(1);
    mlps[shape_of(first)[0] - width == width ? 2 : 1].push_back(first.name);
  }
  return mlps;
}

/// A model may have both kinds of MLP, as one with a vision tower does. The general rules are
/// for the commoner kind, and the others are listed by name in `exceptions`.
size_t usual_mlp_sections(std::span<const Parameter> parameters, Rules& exceptions) {
  const std::map<size_t, Globs> mlps = mlps_by_sections(parameters);
  if (mlps.empty()) return kUnknownSections;
  const size_t usual = std::ranges::max_element(mlps, {}, [](const auto& kind) {
                         return kind.second.size();
                       })->first;
  for (const auto& [sections, weights] : mlps) {
    if (sections == usual) continue;
    Rule& rule = exceptions.emplace_back(Rule{.cut = {0, Dims(sections, 1)}});
    for (const std::string& weight : weights) {
      const size_t leaf = weight.rfind('.');
      rule.patterns.push_back(as_glob(weight));
      rule.patterns.push_back(
          as_glob(weight.substr(0, leaf) + replaced(weight.substr(leaf), "weight", "bias")));
    }
  }
  return usual;
}

/// A critic or a classifier has a plain linear layer in the place of the output layer. A single row
/// cannot have been cut. More rows get no rule, so the ranks must show that each holds all of them.
Rules head_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters) {
  Globs tables{"*word_embeddings.weight", "*word_embeddings_for_head.weight"};
  const auto shape_of_first = [&](bool (*is_wanted)(std::string_view)) {
    const auto found = std::ranges::find_if(parameters, is_wanted, &Parameter::name);
    return found != parameters.end() && found->weight ? found->weight->shape() : Dims();
  };
  const Dims embedding = shape_of_first(is_word_embedding);
  const Dims head = shape_of_first(is_output_layer);
  if (!head.empty() && head[0] == 1 && head != embedding)
    return {vocabulary(std::move(tables)),
            replicated({"*output_layer.weight", "*output_layer.bias"})};
  // If the embedding was left out, the rules of the whole model have already decided.
  const bool is_vocabulary = embedding.empty()
                                 ? std::ranges::none_of(checkpoint.rules, &Rule::is_vocabulary)
                                 : head.empty() || head == embedding;
  if (!is_vocabulary) return {vocabulary(std::move(tables)), replicated({"*output_layer.bias"})};
  tables.insert(tables.end(), {"*output_layer.weight", "*output_layer.bias"});
  return {vocabulary(std::move(tables))};
}

}  // namespace

Rules megatron_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters,
                     bool is_legacy) {
  Rules rules = head_rules(checkpoint, parameters);
  append(rules, tower_rules(parameters));
  const size_t mlp_sections = usual_mlp_sections(parameters, rules);
  if (is_legacy) {
    append(rules, megatron_legacy_rules(known_qkv_version(checkpoint, parameters), mlp_sections));
  } else {
    append(rules, wide_norm_rules(checkpoint, parameters));
    append(rules, megatron_core_rules(mlp_sections));
    // A checkpoint has no parameters yet while its ranks are being joined.
    append(rules, down_projection_rules(parameters, /*is_share=*/checkpoint.parameters.empty()));
    append(rules, section_rules(parameters));
  }
  std::erase_if(rules,
                [](const Rule& rule) { return rule.cut.sections.size() == kUnknownSections; });
  return rules;
}

}  // namespace reshard
