#include "models/families/meta_names.h"

#include "base/text.h"
#include "models/blocks/differences.h"

namespace reshard {
namespace {

/// Adds the names of the three projections of an MLP, and that of the first two when fused.
void add_mlp_names(NameMap& names, std::string_view own, std::string_view common) {
  for (const auto& [left, right] : {std::pair("w1", "gate_proj"),
                                    {"w3", "up_proj"},
                                    {"w2", "down_proj"},
                                    {"w13", "gate_and_up"}})
    names.add(formatted("{}{}.@", own, left), formatted("{}{}.@", common, right));
}

void add_attention_names(NameMap& names, MetaDialect dialect, const Architecture& model) {
  const bool is_latent = model.has(Feature::kLatentAttention);
  const auto add = [&](std::string_view own, std::string_view common) {
    names.add(formatted("attention.{}", own), formatted("self_attn.{}", common));
  };
  const std::string_view holder = dialect == MetaDialect::kMeta || is_latent ? "" : "qkv_linear.";
  for (const char* letters : {"q", "k", "v", "qkv"})
    add(formatted("{}w{}.@", holder, letters), formatted("{}_proj.@", letters));
  add("wo.@", "o_proj.@");
  add("q_norm.@", is_latent ? "q_a_layernorm.@" : "q_norm.@");
  add("k_norm.@", "k_norm.@");
  add("sinks", "sinks");
  add("wq_a.@", "q_a_proj.@");
  add("wq_b.@", "q_b_proj.@");
  add("wkv_a.@", "kv_a_proj_with_mqa.@");
  add("kv_norm.@", "kv_a_layernorm.@");
  add(dialect == MetaDialect::kTitan04 ? "inner_attention.wkv_b.@" : "wkv_b.@", "kv_b_proj.@");
}

std::vector<ExpertStack> expert_stacks(MetaDialect dialect, const Architecture& model) {
  const std::vector<std::string_view> weights{"gate_proj.weight", "up_proj.weight"};
  const std::vector<std::string_view> biases{"gate_proj.bias", "up_proj.bias"};
  const auto one = [](std::string_view name, std::string_view member) {
    return ExpertStack{name, {member}, member.ends_with("bias") ? "E MR" : "E MR C"};
  };
  if (dialect == MetaDialect::kTitan04) {
    return {{"w13.weight", weights, "E M R C"},
            {"w13.bias", biases, "E M R"},
            one("w2.weight", "down_proj.weight"),
            one("w2.bias", "down_proj.bias")};
  }
  const bool has_axes = dialect == MetaDialect::kTitan03;
  if (model.has(Feature::kClampedGate)) {
    return {{has_axes ? "mlp1_weight_EGD" : "mlp1_weight", weights, "E RM C"},
            {has_axes ? "mlp1_bias_EG" : "mlp1_bias", biases, "E RM"},
            one(has_axes ? "mlp2_weight_EDF" : "mlp2_weight", "down_proj.weight"),
            one(has_axes ? "mlp2_bias_ED" : "mlp2_bias", "down_proj.bias")};
  }
  return {one(has_axes ? "w1_EFD" : "w1", "gate_proj.weight"),
          one(has_axes ? "w3_EFD" : "w3", "up_proj.weight"),
          one(has_axes ? "w2_EDF" : "w2", "down_proj.weight")};
}

void add_expert_names(NameMap& names, MetaDialect dialect) {
  const bool is_first = dialect == MetaDialect::kMeta;
  const std::string module = dialect == MetaDialect::kTitan04 ? "feed_forward." : "moe.";
  const char* experts = is_first                           ? "experts.*"
                        : dialect == MetaDialect::kTitan03 ? "routed_experts.inner_experts.*"
                                                           : "routed_experts.*";
  names.add(module + experts, "mlp.experts.*");
  names.add(module + "router.gate.@", "mlp.gate.@");
  names.add(module + (is_first ? "expert_bias" : "expert_bias_E"),
            "mlp.gate.e_score_correction_bias");
  add_mlp_names(names, module + "shared_experts.", "mlp.shared_experts.");
}

}  // namespace

MetaDialect meta_dialect_of(std::span<const Parameter> parameters) {
  const auto has = [&](std::string_view part) {
    return std::ranges::any_of(parameters,
                               [&](const Parameter& one) { return contains(one.name, part); });
  };
  if (has(".w13.")) return MetaDialect::kTitan04;
  return has(".qkv_linear.") || has(".inner_experts.") || has("lm_head.") ? MetaDialect::kTitan03
                                                                          : MetaDialect::kMeta;
}

Naming meta_naming(MetaDialect dialect, const Architecture& model) {
  using enum Feature;
  Naming naming{.names = {{"tok_embeddings.@", "model.embed_tokens.@"},
                          {"norm.@", "model.norm.@"},
                          {dialect == MetaDialect::kMeta ? "output.@" : "lm_head.@", "lm_head.@"},
                          {"output.@", "lm_head.@"}},
                .layers = "layers.",
                .mtp_layers = "mtp_layers.",
                .in_layers = {{"attention_norm.@", "input_layernorm.@"},
                              {"ffn_norm.@", "post_attention_layernorm.@"},
                              {"enorm.@", "enorm.@"},
                              {"hnorm.@", "hnorm.@"},
                              {"eh_proj.@", "eh_proj.@"},
                              {"mtp_norm.@", "final_layernorm.@"}},
                .stacks = expert_stacks(dialect, model),
                .lists_all_names = true,
                // Only the code for Llama rotates neighbouring rows. Latent attention does so in
                // every framework.
                .has_rotary_pairs = !model.features.has_any({kQkNorm, kSinks, kLatentAttention})};
  add_attention_names(naming.in_layers, dialect, model);
  add_mlp_names(naming.in_layers, "feed_forward.", "mlp.");
  add_expert_names(naming.in_layers, dialect);
  if (dialect != MetaDialect::kTitan04) return naming;
  naming.fusions = {{"gate_and_up", {"gate_proj", "up_proj"}, nullptr, /*has_member_axis=*/true}};
  if (!model.has(kLatentAttention))
    naming.fusions.push_back(
        {"qkv_proj", {"q_proj", "k_proj", "v_proj"}, &Architecture::query_groups});
  return naming;
}

std::vector<std::string> blocks_that_titan_lacks(const Architecture& model) {
  using enum Feature;
  Features known{kRotaryPositions, kRmsNorm, kGatedMlp, kGroupedQueries, kOwnHeadSize};
  if (model.has(kLatentAttention)) {
    known.add({kLatentAttention, kQueryRank, kExperts, kDenseLayers, kUnnormalizedRouting,
               kSigmoidRouter, kExpertBias, kSharedExpert, kMultiTokenPrediction});
  } else if (model.has(kSinks)) {
    known.add({kSinks, kClampedGate, kLinearBias, kExperts});
  } else if (model.has(kQkNorm)) {
    known.add({kQkNorm, kExperts});
  }
  std::vector<std::string> lines;
  for (const FeatureInfo& info : distinguishing_features()) {
    if (model.has(info.feature) && !known.has(info.feature)) lines.emplace_back(info.description);
  }
  return lines;
}

}  // namespace reshard
