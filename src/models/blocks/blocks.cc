#include "models/blocks/blocks.h"

namespace reshard {
namespace {

constexpr Length kHidden{&Architecture::hidden_size};
constexpr Length kTokens{&Architecture::vocabulary_rows};
constexpr Length kPositions{&Architecture::max_positions};
constexpr Length kHeadSize{&Architecture::head_size};
constexpr Length kQueries{&Architecture::heads, &Architecture::head_size};
constexpr Length kKeys{&Architecture::query_groups, &Architecture::head_size};

Module norm_module(std::string_view name, std::string_view common_name, Length size = kHidden) {
  return {name, {{common_name, size}}, {}, Split::kReplicated, {Feature::kLayerNorm}};
}

/// How these are cut depends on the model, since a head may also be a critic's. See
/// rules/builtin.cc.
Module vocabulary_module(std::string_view name, std::string_view common_name) {
  return {name, {{common_name, kTokens}}, kHidden, Split::kUndeclared};
}

std::vector<Module> attention_modules() {
  using enum Feature;
  // A group of queries is followed by its key and its value, whatever the number of ranks.
  return {{"linear_proj", {{"o_proj", kHidden}}, kQueries, Split::kRows, {kLinearBias}},
          {"linear_qkv",
           {{"q_proj", kQueries}, {"k_proj", kKeys}, {"v_proj", kKeys}},
           kHidden,
           Split::kColumns,
           {kLinearBias, kQkvBias},
           &Architecture::query_groups}};
}

std::vector<Module> mlp_modules(Size width) {
  using enum Feature;
  return {{"linear_fc1",
           {{"gate_proj", {width}, {kGatedMlp}}, {"up_proj", {width}}},
           kHidden,
           Split::kColumns,
           {kLinearBias}},
          {"linear_fc2", {{"down_proj", kHidden}}, {width}, Split::kRows, {kLinearBias}}};
}

std::vector<Block> make_blocks() {
  using enum Feature;
  using enum Place;
  const Module positions{"position_embeddings", {{"embed_positions", kPositions}}, kHidden};
  const Module sinks{.name = "core_attention", .split = Split::kUndeclared};
  const std::vector qk_norms{norm_module("q_layernorm", "q_norm", kHeadSize),
                             norm_module("k_layernorm", "k_norm", kHeadSize)};
  const Module router{"router", {{"gate", {&Architecture::experts}}}, kHidden};
  const std::vector expert = mlp_modules(&Architecture::expert_width);
  return {
      {kBeforeLayers,
       "embedding.",
       "model.",
       {},
       {vocabulary_module("word_embeddings", "embed_tokens")}},
      {kBeforeLayers, "embedding.", "model.", {kLearnedPositions}, {positions}},
      {kBeforeLayers, "embedding.", "", {kUntranslated}, {{"tokentype_embeddings"}}},
      {kEachLayer, "", "", {}, {norm_module("input_layernorm", "input_layernorm")}},
      {kEachLayer, "self_attention.", "", {kUntranslated}, {sinks}},
      {kEachLayer, "self_attention.", "self_attn.", {}, attention_modules()},
      {kEachLayer, "self_attention.", "self_attn.", {kQkNorm}, qk_norms},
      {kEachLayer, "", "", {}, {norm_module("pre_mlp_layernorm", "post_attention_layernorm")}},
      {kEachLayer, "mlp.", "mlp.", {kExperts}, {router}},
      {kEachExpert, "mlp.experts.", "mlp.experts.", {kExperts}, expert},
      // The gate of the shared experts is a parameter of their module itself, so it comes first.
      {kEachLayer, "mlp.shared_experts.", "", {kUntranslated}, {{"gate_weight"}}},
      {kEachLayer, "mlp.shared_experts.", "", {kUntranslated}, expert},
      {kEachLayer,
       "mlp.",
       "mlp.",
       {},
       mlp_modules(&Architecture::mlp_width),
       /*unless=*/{kExperts}},
      {kAfterLayers, "decoder.", "model.", {}, {norm_module("final_layernorm", "norm")}},
      {kAfterLayers, "", "", {}, {vocabulary_module("output_layer", "lm_head")}},
  };
}

}  // namespace

std::vector<Projection> Module::projections_with(Features features) const {
  std::vector<Projection> present = projections;
  std::erase_if(present, [&](const Projection& one) { return !features.has_all(one.needs); });
  return present;
}

std::string Block::megatron_name(std::string_view module) const {
  return formatted("{}{}{}{}", is_in_layers() ? "decoder.layers.#." : "", megatron_prefix,
                   place == Place::kEachExpert ? "local_experts.#." : "", module);
}

std::string Block::common_name(std::string_view module) const {
  return formatted("{}{}{}{}", is_in_layers() ? "model.layers.#." : "", common_prefix,
                   place == Place::kEachExpert ? "#." : "", module);
}

std::span<const Block> all_blocks() {
  static const std::vector<Block> blocks = make_blocks();
  return blocks;
}

}  // namespace reshard
