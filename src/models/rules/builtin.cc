#include "models/rules/builtin.h"

#include "base/text.h"
#include "models/rules/parts.h"
#include "state/parameters.h"

namespace reshard {
namespace {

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
  if (has("*.linear_qkv.weight") || has("*layers.*.linear_fc2.weight*") ||
      has("decoder.layers.*.mixer.A_log"))
    return NameScheme::kMegatronCore;
  if (has("language_model.*attention.query_key_value.weight") &&
      !has("language_model.*.h.[0-9]*")) {
    return NameScheme::kMegatronLegacy;
  }
  if (has("word_embeddings.weight") && has("transformer.layers.0.attention.query_key_value.weight"))
    return NameScheme::kGlm;
  if (has("*bert.encoder.layer.0.attention.self.query_key_value.weight")) return NameScheme::kPlug;
  if (has("layers.0.attention.wq.weight") || has("layers.0.attention.qkv_linear.wq*.weight") ||
      has("layers.0.attention.wkv_a.weight"))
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
