#include "models/megatron/spelling.h"

#include <set>

#include "base/text.h"
#include "models/blocks/fusion.h"
#include "models/blocks/naming.h"
#include "state/parameters.h"

namespace reshard {
namespace {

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

/// A norm that Transformer Engine makes part of the linear layer after it, its host.
struct FusedNorm {
  std::string_view norm;
  std::string_view host;
};

constexpr FusedNorm kBeforeAttention{"input_layernorm.", "self_attention.linear_qkv."};
constexpr FusedNorm kBeforeDeltaNet{"input_layernorm.", "self_attention.in_proj."};
constexpr FusedNorm kBeforeMamba{"input_layernorm.", "mixer.in_proj."};
constexpr FusedNorm kBeforeMlp{"pre_mlp_layernorm.", "mlp.linear_fc1."};
constexpr FusedNorm kOfQueries{"self_attention.q_layernorm.", "self_attention.linear_q_up_proj."};
constexpr FusedNorm kOfKeys{"self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj."};
constexpr std::string_view kFusedLeaf = "layer_norm_";

const NameMap kGroupedExpertNames{
    {"mlp.experts.local_experts.#.linear_fc1.@", "mlp.experts.linear_fc1.@#"},
    {"mlp.experts.local_experts.#.linear_fc2.@", "mlp.experts.linear_fc2.@#"}};

/// Gives each name in a layer of the language model the rest that `change` makes of it.
void respell_in_layers(std::vector<Parameter>& parameters,
                       const std::function<std::string(const InLayer&)>& change) {
  for (Parameter& parameter : parameters) {
    const InLayer own = in_any_layer(parameter.name);
    if (!own.layer.empty() && !is_of_tower(parameter.name))
      parameter.name = std::string(own.layer) + change(own);
  }
}

/// Fuses the norm in each layer that has a name which starts with `sign`. That is the host, unless
/// another is given.
void fuse_norms(std::vector<Parameter>& parameters, FusedNorm fused, std::string_view sign = "") {
  std::set<std::string, std::less<>> layers;
  for (const Parameter& parameter : parameters) {
    const InLayer own = in_any_layer(parameter.name);
    if (own.rest.starts_with(sign.empty() ? fused.host : sign)) layers.emplace(own.layer);
  }
  if (layers.empty()) return;
  respell_in_layers(parameters, [&](const InLayer& own) {
    return own.rest.starts_with(fused.norm) && layers.contains(own.layer)
               ? formatted("{}{}{}", fused.host, kFusedLeaf, own.rest.substr(fused.norm.size()))
               : std::string(own.rest);
  });
}

std::string unfused(std::string_view rest, std::initializer_list<FusedNorm> norms) {
  for (const auto& [norm, host] : norms) {
    if (rest.starts_with(host) && rest.substr(host.size()).starts_with(kFusedLeaf))
      return formatted("{}{}", norm, rest.substr(host.size() + kFusedLeaf.size()));
  }
  return with_own_expert_modules(rest);
}

void leave_legacy_names(std::vector<Parameter>& parameters) {
  if (spelling_of(parameters) != Spelling::kLegacy) return;
  for (Parameter& parameter : parameters) {
    for (const auto& [legacy, core] : kLegacyParts)
      parameter.name = replaced(parameter.name, legacy, core);
  }
}

bool is_hybrid_model(std::span<const Parameter> parameters) {
  return has_name_with(parameters, "decoder.final_norm.") || has_name_with(parameters, ".mixer.");
}

/// Fuses the norms that a running model has fused. A delta net and a hybrid have no local layers,
/// so a job that says "local" has built theirs by hand, in the likeness of Transformer Engine's.
void fuse_as_in_model(Spelling spelling, std::vector<Parameter>& parameters) {
  const bool is_local = spelling == Spelling::kLocal;
  if (!is_local || is_hybrid_model(parameters)) fuse_norms(parameters, kBeforeMlp);
  if (!is_local || is_hybrid_model(parameters) || has_name_with(parameters, ".in_proj.")) {
    for (const FusedNorm norm : {kBeforeAttention, kBeforeDeltaNet, kBeforeMamba})
      fuse_norms(parameters, norm);
  }
  // An indexer takes the normalized queries, so their norm must be a module of its own.
  if (is_local || has_name_with(parameters, ".indexer.")) return;
  for (const FusedNorm norm : {kOfQueries, kOfKeys}) fuse_norms(parameters, norm);
}

}  // namespace

Spelling spelling_of(std::span<const Parameter> parameters) {
  if (has_name_with(parameters, ".query_key_value.")) return Spelling::kLegacy;
  if (has_name_with(parameters, ".experts.linear_fc1.weight0")) return Spelling::kGroupedExperts;
  const auto is_fused = [](const Parameter& one) {
    return contains(one.name, ".layer_norm_weight") && !is_of_tower(one.name);
  };
  return std::ranges::any_of(parameters, is_fused) ? Spelling::kTransformerEngine
                                                   : Spelling::kLocal;
}

std::string with_own_expert_modules(std::string_view name) {
  return kGroupedExpertNames.backward(name).value_or(std::string(name));
}

void spell_decoder_as_local(std::vector<Parameter>& parameters) {
  leave_legacy_names(parameters);
  respell_in_layers(parameters, [](const InLayer& own) {
    return match_numbered("decoder.layers.#.", own.layer)
               ? unfused(own.rest, {kBeforeAttention, kBeforeMlp})
               : std::string(own.rest);
  });
}

void spell_as_local(std::vector<Parameter>& parameters) {
  leave_legacy_names(parameters);
  for (Parameter& parameter : parameters) {
    if (is_of_mtp(parameter.name))
      parameter.name = replaced(parameter.name, kStoredMtpLayer, kMtpLayer);
  }
  respell_in_layers(parameters, [](const InLayer& own) {
    return unfused(own.rest, {kBeforeAttention, kBeforeDeltaNet, kBeforeMamba, kBeforeMlp,
                              kOfQueries, kOfKeys});
  });
}

void spell_as(Spelling spelling, std::vector<Parameter>& parameters) {
  fuse_as_in_model(spelling, parameters);
  if (spelling != Spelling::kGroupedExperts) return;
  respell_in_layers(parameters, [](const InLayer& own) {
    return kGroupedExpertNames.forward(own.rest).value_or(std::string(own.rest));
  });
}

void spell_as_stored(Spelling spelling, std::vector<Parameter>& parameters) {
  const bool is_hybrid = is_hybrid_model(parameters);
  fuse_as_in_model(spelling, parameters);
  // Plain local layers save their norms as if they were fused, even that before experts.
  if (spelling == Spelling::kLocal && !is_hybrid && !has_name_with(parameters, ".in_proj.") &&
      !has_name_with(parameters, ".linear_kv_up_proj.")) {
    fuse_norms(parameters, kBeforeAttention);
    fuse_norms(parameters, kBeforeMlp, "mlp.");
  }
  for (Parameter& parameter : parameters) {
    if (!is_hybrid && is_of_mtp(parameter.name))
      parameter.name = replaced(parameter.name, kMtpLayer, kStoredMtpLayer);
  }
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
  const size_t dot = name.rfind(".weight");
  if (spelling == Spelling::kLegacy || dot == std::string::npos || name.starts_with("visual."))
    return {};
  const std::string module = name.substr(0, dot);
  const std::string own = module.substr(module.rfind('.') + 1);
  const bool is_linear = contains(own, "linear_") || own.ends_with("_proj");
  if (spelling == Spelling::kLocal)
    return is_linear ? std::vector{module} : std::vector<std::string>();
  if (is_one_of(own, {"linear_qkv", "linear_kv_up_proj"}))
    return {module, replaced(module, own, "core_attention")};
  // Mamba's own norm is not one of Transformer Engine's.
  const bool is_norm = own.ends_with("norm") && own != "norm";
  return is_linear || is_norm ? std::vector{module} : std::vector<std::string>();
}

}  // namespace reshard
