#include "models/blocks/blocks.h"

#include "base/text.h"

namespace reshard {
namespace {

using Model = Architecture;

/// The product of some of a model's sizes.
template <Size... kSizes>
constexpr Length kProduct{[](const Model& model) { return numel_of(Dims{model.*kSizes...}); }};

constexpr Length kOne{[](const Model&) -> int64_t { return 1; }};
constexpr Length kHidden{&Model::hidden_size};
constexpr Length kQueries = kProduct<&Model::heads, &Model::head_size>;
constexpr Length kKeys = kProduct<&Model::query_groups, &Model::head_size>;
constexpr Length kLinearKeys = kProduct<&Model::linear_key_heads, &Model::linear_key_size>;
constexpr Length kLinearValues = kProduct<&Model::linear_value_heads, &Model::linear_value_size>;
constexpr Length kLinearHeads{&Model::linear_value_heads};
/// The convolution of a delta net or of Mamba mixes the queries, the keys and the values.
constexpr Length kConvolved{[](const Model& model) {
  return checked_add(numel_of(Dims{2, kLinearKeys.in(model)}), kLinearValues.in(model));
}};

Module norm_module(std::string_view name, std::string_view common_name, Length size = kHidden) {
  return {.name = name,
          .projections = {{common_name, size}},
          .bias = {Feature::kLayerNorm},
          .is_norm = true};
}

Module linear_module(std::string_view name, std::string_view common_name, Length rows,
                     Length columns, Split split) {
  return {name, {{common_name, rows}}, {columns}, split, {Feature::kLinearBias}};
}

/// A parameter with one number for each head.
Module head_parameter(std::string_view name, Length heads = kLinearHeads) {
  return {name, {{name, heads}}, {}, Split::kColumns};
}

Module qkv_module() {
  using enum Feature;
  // A group of queries is followed by its key and its value, whatever the number of ranks.
  return {"linear_qkv.@",
          {{"q_proj.@", kQueries},
           {"q_gate.@", kQueries, {kGatedAttention}},
           {"k_proj.@", kKeys},
           {"v_proj.@", kKeys}},
          {kHidden},
          Split::kColumns,
          {kLinearBias, kQkvBias},
          &Model::query_groups};
}

std::vector<Module> indexer_modules() {
  using enum Split;
  Module key_norm = norm_module("k_norm.@", "k_norm.@", &Model::index_head_size);
  key_norm.bias = {Feature::kIndexer};
  return {linear_module("linear_wq_b.@", "wq_b.@",
                        kProduct<&Model::index_heads, &Model::index_head_size>, &Model::query_rank,
                        kReplicated),
          linear_module("linear_wk.@", "wk.@", &Model::index_head_size, kHidden, kReplicated),
          key_norm,
          linear_module("linear_weights_proj.@", "weights_proj.@", &Model::index_heads, kHidden,
                        kReplicated)};
}

void add_attention(std::vector<Block>& blocks) {
  using enum Feature;
  using enum Split;
  constexpr Length kOutputs{[](const Model& model) {
    return model.heads * (model.has(kLatentAttention) ? model.value_head_size : model.head_size);
  }};
  constexpr Length kLatentQueries{
      [](const Model& model) { return model.heads * (model.head_size + model.rotary_head_size); }};
  constexpr Length kCompressed{
      [](const Model& model) { return model.key_value_rank + model.rotary_head_size; }};
  constexpr Length kExpanded{
      [](const Model& model) { return model.heads * (model.head_size + model.value_head_size); }};
  const auto add = [&](Features needs, std::vector<Module> modules, Features unless = {}) {
    needs.set(kAttention);
    blocks.push_back(
        {Place::kEachLayer, "self_attention.", "self_attn.", needs, std::move(modules), unless});
  };
  add({kSinks}, {{"core_attention.softmax_offset", {{"sinks", &Model::heads}}, {}, kColumns}});
  blocks.push_back({Place::kEachLayer,
                    "self_attention.core_attention.indexer.",
                    "self_attn.indexer.",
                    {kAttention, kIndexer},
                    indexer_modules()});
  add({}, {linear_module("linear_proj.@", "o_proj.@", kHidden, kOutputs, kRows)});
  blocks.push_back({Place::kEachLayer,
                    "self_attention.",
                    "",
                    {kAttention, kPostNorms},
                    {norm_module("linear_proj.post_layernorm.@", "post_mixer_layernorm.@")}});
  add({}, {qkv_module()}, /*unless=*/{kLatentAttention});
  add({kLatentAttention},
      {linear_module("linear_q_proj.@", "q_proj.@", kLatentQueries, kHidden, kColumns)},
      /*unless=*/{kQueryRank});
  add({kLatentAttention, kQueryRank},
      {linear_module("linear_q_down_proj.@", "q_a_proj.@", &Model::query_rank, kHidden,
                     kUndeclared),
       linear_module("linear_q_up_proj.@", "q_b_proj.@", kLatentQueries, &Model::query_rank,
                     kColumns)});
  add({kLatentAttention}, {linear_module("linear_kv_down_proj.@", "kv_a_proj_with_mqa.@",
                                         kCompressed, kHidden, kUndeclared),
                           linear_module("linear_kv_up_proj.@", "kv_b_proj.@", kExpanded,
                                         &Model::key_value_rank, kColumns)});
  add({kLatentAttention, kQueryRank},
      {norm_module("q_layernorm.@", "q_a_layernorm.@", &Model::query_rank)});
  add({kLatentAttention},
      {norm_module("kv_layernorm.@", "kv_a_layernorm.@", &Model::key_value_rank)});
  add({kQkNorm},
      {norm_module("q_layernorm.@", "q_norm.@", &Model::head_size),
       norm_module("k_layernorm.@", "k_norm.@", &Model::head_size)},
      /*unless=*/{kLatentAttention});
  add({kWideQkNorm},
      {norm_module("q_layernorm.@", "q_norm.@", kQueries),
       norm_module("k_layernorm.@", "k_norm.@", kKeys)},
      /*unless=*/{kLatentAttention});
}

std::vector<Module> delta_net_modules() {
  using enum Split;
  return {head_parameter("dt_bias"),
          head_parameter("A_log"),
          {"in_proj.@",
           {{"in_proj_q.@", kLinearKeys},
            {"in_proj_k.@", kLinearKeys},
            {"in_proj_v.@", kLinearValues},
            {"in_proj_z.@", kLinearValues},
            {"in_proj_b.@", kLinearHeads},
            {"in_proj_a.@", kLinearHeads}},
           {kHidden},
           kUndeclared},
          {"conv1d.@", {{"conv1d.@", kConvolved}}, {kOne, &Model::convolution_width}, kUndeclared},
          norm_module("out_norm.@", "norm.@", &Model::linear_value_size),
          linear_module("out_proj.@", "out_proj.@", kHidden, kLinearValues, kRows)};
}

std::vector<Module> mamba_modules() {
  using enum Split;
  constexpr Length kProjected{[](const Model& model) {
    return checked_add(kConvolved.in(model), kLinearValues.in(model) + model.linear_value_heads);
  }};
  return {{"conv1d_@",
           {{"conv1d.@", kConvolved}},
           {kOne, &Model::convolution_width},
           kUndeclared,
           {Feature::kMamba}},
          head_parameter("dt_bias"),
          head_parameter("A_log"),
          head_parameter("D"),
          {"in_proj.@", {{"in_proj.@", kProjected}}, {kHidden}, kUndeclared},
          {"norm.@", {{"norm.@", kLinearValues}}, {}, kColumns},
          {"out_proj.@", {{"out_proj.@", kHidden}}, {kLinearValues}, kRows}};
}

std::vector<Module> mlp_modules(Size width, Length outside = kHidden) {
  using enum Feature;
  return {{"linear_fc1.@",
           {{"gate_proj.@", width, {kGatedMlp}}, {"up_proj.@", width}},
           {outside},
           Split::kColumns,
           {kLinearBias}},
          linear_module("linear_fc2.@", "down_proj.@", outside, width, Split::kRows)};
}

void add_mlps(std::vector<Block>& blocks) {
  using enum Feature;
  using enum Place;
  using enum Split;
  constexpr Length kLatent{&Model::expert_latent_size};
  constexpr Length kExpertInputs{[](const Model& model) {
    return model.has(kLatentExperts) ? model.expert_latent_size : model.hidden_size;
  }};
  const auto add = [&](Features needs, std::vector<Module> modules) {
    blocks.push_back({kEachLayer, "mlp.", "mlp.", needs, std::move(modules)});
  };
  add({kExperts}, {linear_module("router.@", "gate.@", &Model::experts, kHidden, kReplicated)});
  add({kExperts, kExpertBias},
      {{"router.expert_bias", {{"gate.e_score_correction_bias", &Model::experts}}}});
  add({kExperts, kLatentExperts},
      {linear_module("fc1_latent_proj.@", "fc1_latent_proj.@", kLatent, kHidden, kReplicated),
       linear_module("fc2_latent_proj.@", "fc2_latent_proj.@", kHidden, kLatent, kReplicated)});
  blocks.push_back({kEachExpert,
                    "mlp.experts.",
                    "mlp.experts.",
                    {kExperts},
                    mlp_modules(&Model::expert_width, kExpertInputs)});
  // The gate of the shared expert is a parameter of that expert's own module, so it comes first.
  add({kExperts, kSharedExpertGate},
      {{"shared_experts.gate_@", {{"shared_expert_gate.@", kOne}}, {kHidden}}});
  blocks.push_back({kEachLayer,
                    "mlp.shared_experts.",
                    "mlp.shared_experts.",
                    {kExperts, kSharedExpert},
                    mlp_modules(&Model::shared_expert_width)});
  add({kDenseMlp}, mlp_modules(&Model::mlp_width));
  blocks.push_back({kEachLayer,
                    "mlp.",
                    "",
                    {kDenseMlp, kPostNorms},
                    {norm_module("linear_fc2.post_layernorm.@", "post_feedforward_layernorm.@")}});
}

void add_ends(std::vector<Block>& blocks) {
  using enum Feature;
  using enum Place;
  using enum Split;
  constexpr Length kTokens{&Model::vocabulary_rows};
  constexpr Length kTwoHidden{[](const Model& model) { return 2 * model.hidden_size; }};
  const Module words{"word_embeddings.@", {{"embed_tokens.@", kTokens}}, {kHidden}, kUndeclared};
  const Module positions{
      "position_embeddings.@", {{"embed_positions.@", &Model::max_positions}}, {kHidden}};
  const std::vector joining{norm_module("enorm.@", "enorm.@"),
                            norm_module("hnorm.@", "hnorm.@"),
                            {"eh_proj.@", {{"eh_proj.@", kHidden}}, {kTwoHidden}, kColumns}};
  const Module hybrid_norm = norm_module("final_norm.@", "norm.@");
  const Module tokens{"output_layer.@", {{"lm_head.@", kTokens}}, {kHidden}, kUndeclared};
  const Module values{"output_layer.@", {{"score.@", &Model::labels}}, {kHidden}, kUndeclared};
  append(blocks,
         std::vector<Block>{
             {kBeforeLayers, "embedding.", "model.", {}, {words}},
             {kBeforeLayers, "embedding.", "model.", {kLearnedPositions}, {positions}},
             {kBeforeLayers, "embedding.", "", {kUntranslated}, {{"tokentype_embeddings.@"}}},
             {kAfterLayers, "decoder.", "model.", {kHybrid}, {hybrid_norm}},
             {kAfterLayers, "decoder.", "model.", {kSplitLayers}, {hybrid_norm}},
             {kAfterLayers, "decoder.", "model.", {}, {norm_module("final_layernorm.@", "norm.@")}},
             {kBeforeMtpLayer, "", "", {}, joining},
             {kAfterMtpLayer, "", "", {}, {norm_module("final_layernorm.@", "final_layernorm.@")}},
             {kHead, "", "", {kValueHead}, {values}},
             {kHead, "", "", {}, {tokens}, /*unless=*/{kValueHead}},
         });
}

std::vector<Block> make_blocks() {
  using enum Feature;
  using enum Place;
  const Module mixer_norm = norm_module("input_layernorm.@", "input_layernorm.@");
  const Module mlp_norm = norm_module("pre_mlp_layernorm.@", "post_attention_layernorm.@");
  std::vector<Block> blocks{{kEachLayer, "", "", {kMixerNorm}, {mixer_norm}}};
  add_attention(blocks);
  blocks.push_back(
      {kEachLayer, "self_attention.", "linear_attn.", {kDeltaNet}, delta_net_modules()});
  blocks.push_back({kEachLayer, "mixer.", "mamba.", {kMamba}, mamba_modules()});
  blocks.push_back({kEachLayer, "", "", {kMlpNorm}, {mlp_norm}});
  add_mlps(blocks);
  add_ends(blocks);
  return blocks;
}

}  // namespace

std::vector<Projection> Module::projections_with(Features features) const {
  std::vector<Projection> present = projections;
  std::erase_if(present, [&](const Projection& one) { return !features.has_all(one.needs); });
  return present;
}

std::string Block::megatron_name(std::string_view module) const {
  return formatted("{}{}{}", megatron_prefix, place == Place::kEachExpert ? "local_experts.#." : "",
                   module);
}

std::string Block::common_name(std::string_view module) const {
  return formatted("{}{}{}", common_prefix, place == Place::kEachExpert ? "#." : "", module);
}

std::span<const Block> all_blocks() {
  static const std::vector<Block> blocks = make_blocks();
  return blocks;
}

std::optional<InStack> in_stack(std::string_view stack, std::string_view name) {
  const size_t dot = name.starts_with(stack) ? name.find('.', stack.size()) : name.npos;
  if (dot == name.npos) return std::nullopt;
  const std::optional<int64_t> layer = parse_count(name.substr(stack.size(), dot - stack.size()));
  if (!layer || *layer >= kMostLayers) return std::nullopt;
  return InStack{*layer, name.substr(dot + 1)};
}

}  // namespace reshard
