#include "models/blocks/architecture.h"

namespace reshard {

std::vector<std::string> Features::describe() const {
  using enum Feature;
  constexpr auto kDescriptions = std::to_array<std::pair<Feature, std::string_view>>({
      {kLearnedPositions, "learned positions (position_embedding_type)"},
      {kRotaryPositions, "rotary positions (position_embedding_type)"},
      {kLayerNorm, "LayerNorm (normalization)"},
      {kRmsNorm, "RMSNorm (normalization)"},
      {kGatedMlp, "a gated MLP (swiglu)"},
      {kPlainMlp, "a plain MLP (no swiglu)"},
      {kLinearBias, "a bias on each linear layer (add_bias_linear)"},
      {kQkvBias, "a bias on queries, keys and values (add_qkv_bias)"},
      {kQkNorm, "norms on queries and keys (qk_layernorm)"},
      {kGroupedQueries, "grouped queries (num_query_groups)"},
      {kOwnHeadSize, "heads that do not add up to the hidden size (kv_channels)"},
      {kExperts, "experts (num_experts)"},
      {kDenseLayers, "layers without experts (moe_layer_freq)"},
      {kSoftmaxBeforeTopK, "softmax before top-k (moe_router_pre_softmax, no norm_topk_prob)"},
  });
  std::vector<std::string> lines;
  for (const auto& [feature, description] : kDescriptions) {
    if (has(feature)) lines.emplace_back(description);
  }
  return lines;
}

std::vector<std::string> differences(const Architecture& left, const Architecture& right) {
  std::vector<std::string> lines;
  const auto compare = [&](std::string_view what, auto read) {
    const std::optional own(std::invoke(read, left));
    const std::optional other(std::invoke(read, right));
    if (own && other && *own != *other) {
      lines.push_back(
          formatted("{}: {} in {}, but {} in {}", what, *own, left.source, *other, right.source));
    }
  };
  for (const Feature feature :
       {Feature::kLearnedPositions, Feature::kLayerNorm, Feature::kGatedMlp})
    compare(Features{feature}.describe()[0], [&](const auto& model) { return model.has(feature); });
  compare("layers", &Architecture::layers);
  compare("hidden size", &Architecture::hidden_size);
  compare("attention heads", &Architecture::heads);
  compare("key and value heads", &Architecture::query_groups);
  compare("head size", &Architecture::head_size);
  compare("norm epsilon", &Architecture::norm_epsilon);
  compare("rotary base (rope_theta)", &Architecture::rope_base);
  compare("rope_scaling factor", &Architecture::rope_scaling);
  if (left.has(Feature::kRotaryPositions) && !left.rope_scaling && right.rope_scaling == 1)
    lines.push_back(formatted("use_scaled_rope is set in {}, but {} has no rope_scaling",
                              left.source, right.source));
  compare("attention window (window_size)", &Architecture::window);
  if (left.experts_per_token == 0 || right.experts_per_token == 0) return lines;
  compare("experts for each token", &Architecture::experts_per_token);
  compare("normalized routing (norm_topk_prob)",
          [](const auto& model) { return !model.has(Feature::kSoftmaxBeforeTopK); });
  return lines;
}

}  // namespace reshard
