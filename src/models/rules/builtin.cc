#include "models/rules/builtin.h"

#include <unordered_map>

#include "base/text.h"
#include "models/blocks/blocks.h"
#include "models/megatron/names.h"
#include "state/parameters.h"

namespace reshard {
namespace {

using Globs = std::vector<std::string>;
using Rules = std::vector<Rule>;

/// A rule that gets this number of sections is dropped.
constexpr size_t kUnknownSections = 0;

Rule vocabulary(Globs names) { return {std::move(names), {.axis = 0}, /*is_vocabulary=*/true}; }
Rule replicated(Globs names) { return {std::move(names), {}}; }

Globs with_leaves(const Globs& modules, std::initializer_list<std::string_view> leaves) {
  Globs names;
  for (const std::string& module : modules) {
    for (const std::string_view leaf : leaves) names.push_back(formatted("{}.{}", module, leaf));
  }
  return names;
}

/// A column-parallel layer is cut by its outputs, and so is its bias.
Rule columns(const Globs& modules, size_t sections = 1) {
  return {with_leaves(modules, {"weight", "bias"}), {0, Dims(sections, 1)}};
}

/// A row-parallel layer is cut by its inputs, and every rank has its whole bias.
void add_rows(Rules& rules, const Globs& modules) {
  rules.push_back({with_leaves(modules, {"weight"}), {.axis = 1}});
  rules.push_back(replicated(with_leaves(modules, {"bias"})));
}

/// Gives a glob for a module that also matches it in cross attention, a tower or an MTP layer.
std::string glob_of(const Block& block, const Module& module) {
  const std::string name = replaced(block.megatron_name(module.name), "decoder.layers.#.", "");
  return "*" +
         replaced(replaced(replaced(name, "self_attention.", "."), "embedding.", ""), "#", "*");
}

/// Gives the rule for the weight of a module in the table of blocks, and that for its bias.
Rules rules_of(const Module& module, const std::string& glob, size_t mlp_sections) {
  Rules rules;
  // Each rank holds whole groups, so a module that has groups is cut as one section.
  const bool has_sections = module.projections.size() > 1 && module.groups == nullptr;
  switch (module.split) {
    case Split::kColumns: return {columns({glob}, has_sections ? mlp_sections : 1)};
    case Split::kRows: add_rows(rules, {glob}); break;
    case Split::kReplicated: return {replicated({glob, glob + ".weight", glob + ".*bias"})};
    case Split::kUndeclared: break;
  }
  return rules;
}

/// Experts that share one tensor have no rule, as they are cut in ways of their own.
Rules megatron_core_rules(size_t mlp_sections) {
  Rules rules{
      replicated({"*layernorm.*", "*.layer_norm_weight", "*.layer_norm_bias", "*.inv_freq"})};
  for (const Block& block : all_blocks()) {
    for (const Module& module : block.modules) {
      append(rules, rules_of(module, glob_of(block, module), mlp_sections));
      if (block.place != Place::kEachExpert) continue;
      // Grouped experts share a module, in which each has a numbered weight and bias.
      for (Rule& rule : rules_of(module, formatted("*.experts.{}", module.name), mlp_sections)) {
        for (std::string& pattern : rule.patterns) pattern += "[0-9]*";
        rules.push_back(std::move(rule));
      }
    }
  }
  return rules;
}

Rules megatron_legacy_rules(std::optional<double> version, size_t mlp_sections) {
  const size_t qkv_sections = !version ? kUnknownSections : *version == 0 ? 3 : 1;
  Rules rules{
      columns({"*.query_key_value"}, qkv_sections), columns({"*.dense_h_to_4h"}, mlp_sections),
      replicated({"*layernorm.*", "*.input_norm.*", "*.post_attention_norm.*", "*.final_norm.*",
                  "*position_embeddings.weight", "*tokentype_embeddings.weight", "*.inv_freq"})};
  add_rows(rules, {"*attention.dense", "*.dense_4h_to_h"});
  return rules;
}

Rules glm_rules() {
  Rules rules{vocabulary({"*word_embeddings.weight"}),
              columns({"*.query_key_value"}, 3),
              columns({"*.key_value"}, 2),
              columns({"*.dense_h_to_4h", "*attention.relative", "*attention.query"}),
              {{"*.r_w_bias", "*.r_r_bias"}, {.axis = 0}},
              replicated({"*layernorm.*", "*position_embeddings.*"})};
  add_rows(rules, {"*attention.dense", "*.dense_4h_to_h"});
  return rules;
}

Rules plug_rules() {
  Rules rules{vocabulary({"*word_embeddings.weight", "*cls.predictions.decoder_weight",
                          "*cls.predictions.bias"}),
              columns({"*.query_key_value"}, 3), columns({"*.key_value"}, 2),
              columns({"*.intermediate.dense", "*.intermediate", "*.cross_attention.query"}),
              replicated({"*LayerNorm.*", "*layernorm.*", "*position_embeddings.weight",
                          "*token_type_embeddings.weight", "*.pooler.dense.*",
                          "*.transform.dense.*", "*.seq_relationship.*"})};
  add_rows(rules, {"*.output.dense", "*.output", "*attention.dense"});
  return rules;
}

/// Llama 1 and 2 cut the embedding by its columns, and Llama 3 by its rows. Only a rank's share
/// shows which.
Rules meta_rules(std::span<const Parameter> parameters) {
  const Parameter* embedding = find_parameter(parameters, "tok_embeddings.weight");
  const Parameter* norm = find_parameter(parameters, "norm.weight");
  Rules rules{columns({"output", "lm_head", "*.wq", "*.wk", "*.wv", "*.w1", "*.w3"}),
              replicated({"norm.weight", "*_norm.weight", "rope.freqs", "*.rope.freqs"})};
  add_rows(rules, {"*.wo", "*.w2"});
  if (embedding != nullptr && norm != nullptr && shape_of(*embedding).size() == 2) {
    const bool is_narrow = shape_of(*embedding)[1] < numel_of(shape_of(*norm));
    rules.push_back({{embedding->name}, {.axis = is_narrow ? 1 : 0}});
  }
  return rules;
}

bool has_name(std::span<const Parameter> parameters, const std::string& glob) {
  return std::ranges::any_of(parameters,
                             [&](const Parameter& one) { return matches_glob(glob, one.name); });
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

Rules megatron_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters,
                     bool is_legacy) {
  Rules rules = head_rules(checkpoint, parameters);
  const size_t mlp_sections = usual_mlp_sections(parameters, rules);
  append(rules, is_legacy
                    ? megatron_legacy_rules(known_qkv_version(checkpoint, parameters), mlp_sections)
                    : megatron_core_rules(mlp_sections));
  std::erase_if(rules,
                [](const Rule& rule) { return rule.cut.sections.size() == kUnknownSections; });
  return rules;
}

Rules scheme_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters) {
  switch (name_scheme_of(parameters)) {
    case NameScheme::kMegatronCore: return megatron_rules(checkpoint, parameters, false);
    case NameScheme::kMegatronLegacy: return megatron_rules(checkpoint, parameters, true);
    case NameScheme::kGlm: return glm_rules();
    case NameScheme::kPlug: return plug_rules();
    case NameScheme::kMeta: return meta_rules(parameters);
    case NameScheme::kUnknown: break;
  }
  return {};
}

}  // namespace

NameScheme name_scheme_of(std::span<const Parameter> parameters) {
  const auto has = [&](const std::string& glob) { return has_name(parameters, glob); };
  // The vision towers of Qwen have a linear_fc2 too, but in "blocks".
  if (has("*.linear_qkv.weight") || has("*layers.*.linear_fc2.weight*"))
    return NameScheme::kMegatronCore;
  if (has("language_model.*attention.query_key_value.weight") &&
      !has("language_model.*.h.[0-9]*")) {
    return NameScheme::kMegatronLegacy;
  }
  if (has("word_embeddings.weight") && has("transformer.layers.0.attention.query_key_value.weight"))
    return NameScheme::kGlm;
  if (has("*bert.encoder.layer.0.attention.self.query_key_value.weight")) return NameScheme::kPlug;
  if (has("layers.0.attention.wq.weight") || has("layers.0.attention.qkv_linear.wq.weight"))
    return NameScheme::kMeta;
  return NameScheme::kUnknown;
}

std::vector<Rule> rules_for(const Checkpoint& checkpoint, std::span<const Parameter> parameters) {
  Rules rules = checkpoint.rules;
  append(rules, scheme_rules(checkpoint, parameters));
  return rules;
}

std::vector<Rule> rules_by_megatron_modules(const Checkpoint& checkpoint,
                                            std::span<const Parameter> parameters) {
  if (name_scheme_of(parameters) != NameScheme::kUnknown ||
      !has_name(parameters, "*.dense_h_to_4h.weight"))
    return {};
  return megatron_rules(checkpoint, parameters, true);
}

std::optional<double> known_qkv_version(const Checkpoint& checkpoint,
                                        std::span<const Parameter> parameters) {
  if (const std::optional<Document> version = checkpoint.extra("checkpoint_version"))
    return version->root.real();
  // Megatron had stopped reordering by the time that it renamed this module.
  return has_name(parameters, "*.self_attention.*") ? std::optional(3.0) : std::nullopt;
}

double qkv_version(const Checkpoint& checkpoint, std::span<const Parameter> parameters) {
  if (const std::optional<double> version = known_qkv_version(checkpoint, parameters))
    return *version;
  throw ambiguous(
      "{}: it has no checkpoint_version, which gives the order of the rows of query_key_value",
      checkpoint.origin.path)
      .with_hint("convert the files that Megatron saved");
}

}  // namespace reshard
