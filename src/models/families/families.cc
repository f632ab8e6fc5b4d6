#include "models/families/families.h"

namespace reshard {
namespace {

ConfigKeys llama_keys(std::initializer_list<SizeKey> more_sizes = {}) {
  ConfigKeys keys{.sizes = {{"hidden_size", &Architecture::hidden_size, SizeKey::kRequired},
                            {"intermediate_size", &Architecture::mlp_width},
                            {"num_hidden_layers", &Architecture::layers, SizeKey::kRequired},
                            {"num_attention_heads", &Architecture::heads, SizeKey::kRequired},
                            {"num_key_value_heads", &Architecture::query_groups},
                            {"head_dim", &Architecture::head_size},
                            {"max_position_embeddings", &Architecture::max_positions}},
                  .norm_epsilon = {"rms_norm_eps", 1e-6},
                  .refused = {{"use_sliding_window", false}, {"quantization_config", false}}};
  keys.sizes.insert(keys.sizes.end(), more_sizes);
  return keys;
}

/// Starts a family that has Llama's blocks, and the features of `more`.
ModelFamily like_llama(std::string_view model_type, std::string_view class_name, Features more = {},
                       ConfigKeys keys = llama_keys()) {
  using enum Feature;
  more.add({kRotaryPositions, kRmsNorm, kGatedMlp});
  return {model_type, class_name, more, {kGroupedQueries, kOwnHeadSize}, std::move(keys)};
}

ModelFamily llama() {
  ModelFamily family = like_llama("llama", "LlamaForCausalLM");
  family.optional.set(Feature::kLinearBias);
  family.keys.features = {{"attention_bias", Feature::kLinearBias},
                          {"mlp_bias", Feature::kLinearBias}};
  return family;
}

ModelFamily mistral() {
  ModelFamily family = like_llama("mistral", "MistralForCausalLM");
  family.keys.window = 4096;
  return family;
}

ModelFamily mixtral() {
  ModelFamily family =
      like_llama("mixtral", "MixtralForCausalLM", {Feature::kExperts},
                 llama_keys({{"intermediate_size", &Architecture::expert_width},
                             {"num_local_experts", &Architecture::experts},
                             {"num_experts_per_tok", &Architecture::experts_per_token, 2}}));
  family.keys.norm_epsilon.second = 1e-5;
  family.keys.rope_base = 1e6;
  family.keys.window = 0;
  family.naming.names = {
      {"model.layers.#.block_sparse_moe.gate.@", "model.layers.#.mlp.gate.@"},
      {"model.layers.#.block_sparse_moe.experts.#.w1.@",
       "model.layers.#.mlp.experts.#.gate_proj.@"},
      {"model.layers.#.block_sparse_moe.experts.#.w3.@", "model.layers.#.mlp.experts.#.up_proj.@"},
      {"model.layers.#.block_sparse_moe.experts.#.w2.@",
       "model.layers.#.mlp.experts.#.down_proj.@"}};
  return family;
}

ModelFamily qwen3_moe() {
  using enum Feature;
  ModelFamily family =
      like_llama("qwen3_moe", "Qwen3MoeForCausalLM", {kQkNorm, kExperts},
                 llama_keys({{"num_experts", &Architecture::experts},
                             {"num_experts_per_tok", &Architecture::experts_per_token, 8},
                             {"moe_intermediate_size", &Architecture::expert_width}}));
  family.optional.add({kDenseLayers, kSoftmaxBeforeTopK});
  family.keys.features = {{"norm_topk_prob", kSoftmaxBeforeTopK, /*is_negated=*/true}};
  return family;
}

ModelFamily gpt2() {
  using enum Feature;
  return {
      .model_type = "gpt2",
      .class_name = "GPT2LMHeadModel",
      .required = {kLearnedPositions, kLayerNorm, kPlainMlp, kLinearBias},
      .keys = {.sizes = {{"n_embd", &Architecture::hidden_size, 768},
                         {"n_layer", &Architecture::layers, 12},
                         {"n_head", &Architecture::heads, 12},
                         {"n_inner", &Architecture::mlp_width},
                         {"n_positions", &Architecture::max_positions}},
               .norm_epsilon = {"layer_norm_epsilon", 1e-5},
               .refused = {{"scale_attn_weights", true},
                           {"scale_attn_by_inverse_layer_idx", false}}},
      .naming = {.names = {{"transformer.wte.@", "model.embed_tokens.@"},
                           {"transformer.wpe.@", "model.embed_positions.@"},
                           {"transformer.ln_f.@", "model.norm.@"},
                           {"transformer.h.#.ln_1.@", "model.layers.#.input_layernorm.@"},
                           {"transformer.h.#.ln_2.@", "model.layers.#.post_attention_layernorm.@"},
                           {"transformer.h.#.attn.c_attn.@", "model.layers.#.self_attn.qkv_proj.@"},
                           {"transformer.h.#.attn.c_proj.@", "model.layers.#.self_attn.o_proj.@"},
                           {"transformer.h.#.mlp.c_fc.@", "model.layers.#.mlp.up_proj.@"},
                           {"transformer.h.#.mlp.c_proj.@", "model.layers.#.mlp.down_proj.@"}},
                 .fusions = {{"qkv_proj", {{"q_proj"}, {"k_proj"}, {"v_proj"}}}},
                 .is_transposed = true,
                 .optional_prefix = "transformer."}};
}

Error no_family_error(const Architecture& model) {
  return unsupported("{}: none of the architectures that are translated has just these features:",
                     model.source)
      .with_details(model.features.describe());
}

}  // namespace

bool ModelFamily::allows(Features features) const {
  Features allowed = required;
  allowed.add(optional);
  return allowed.has_all(features);
}

std::span<const ModelFamily> all_families() {
  // Mistral has Llama's tensors and comes after it, so only a config.json can select it.
  static const std::vector<ModelFamily> families{
      llama(),
      mistral(),
      like_llama("qwen2", "Qwen2ForCausalLM", {Feature::kQkvBias}),
      like_llama("qwen3", "Qwen3ForCausalLM", {Feature::kQkNorm},
                 llama_keys({{"head_dim", &Architecture::head_size, 128}})),
      mixtral(),
      qwen3_moe(),
      gpt2()};
  return families;
}

const ModelFamily* find_family(std::string_view model_type) {
  const auto family = std::ranges::find(all_families(), model_type, &ModelFamily::model_type);
  return family != all_families().end() ? &*family : nullptr;
}

const ModelFamily& family_for(const Architecture& model) {
  for (const ModelFamily& family : all_families()) {
    if (family.fits(model.features)) return family;
  }
  throw no_family_error(model);
}

void require_possible_family(const Architecture& model) {
  const auto allows = [&](const ModelFamily& family) { return family.allows(model.features); };
  if (std::ranges::none_of(all_families(), allows)) throw no_family_error(model);
}

}  // namespace reshard
