#include "base/text.h"
#include "models/families/config.h"

namespace reshard {

Architecture architecture_in_params(const Settings& params) {
  using enum Feature;
  const ConfigKeys keys{.sizes = {{"n_layers", &Architecture::layers, SizeKey::kRequired},
                                  {"dim", &Architecture::hidden_size, SizeKey::kRequired},
                                  {"n_heads", &Architecture::heads, SizeKey::kRequired},
                                  {"n_kv_heads", &Architecture::query_groups},
                                  {"head_dim", &Architecture::head_size}},
                        .norm_epsilon = {"norm_eps", 1e-5},
                        .refused = {{"moe", false},
                                    {"moe_args", false},
                                    {"use_qk_norm", false},
                                    {"yarn", false},
                                    {"quantization_args", false}},
                        .window = 0};
  Architecture model = read_keys(params, keys, {kRotaryPositions, kRmsNorm, kGatedMlp});
  model.rope_base = params.number("rope_theta").value_or(keys.rope_base);
  // With scaling, the factor stays unknown. It is 8 or 32, depending on the model.
  if (!params.is_set("use_scaled_rope")) model.rope_scaling = 1;
  return model;
}

void from_meta(std::vector<Parameter>& parameters, const Architecture& model) {
  static const NameMap names{
      {"tok_embeddings.@", "model.embed_tokens.@"},
      {"norm.@", "model.norm.@"},
      {"output.@", "lm_head.@"},
      {"layers.#.attention_norm.@", "model.layers.#.input_layernorm.@"},
      {"layers.#.ffn_norm.@", "model.layers.#.post_attention_layernorm.@"},
      {"layers.#.attention.wq.@", "model.layers.#.self_attn.q_proj.@"},
      {"layers.#.attention.wk.@", "model.layers.#.self_attn.k_proj.@"},
      {"layers.#.attention.wv.@", "model.layers.#.self_attn.v_proj.@"},
      {"layers.#.attention.wo.@", "model.layers.#.self_attn.o_proj.@"},
      {"layers.#.feed_forward.w1.@", "model.layers.#.mlp.gate_proj.@"},
      {"layers.#.feed_forward.w3.@", "model.layers.#.mlp.up_proj.@"},
      {"layers.#.feed_forward.w2.@", "model.layers.#.mlp.down_proj.@"},
  };
  for (Parameter& parameter : parameters) {
    // torchtitan keeps the queries, keys and values in a module of their own.
    parameter.name = replaced(parameter.name, ".attention.qkv_linear.", ".attention.");
    parameter.name = names.forward(parameter.name).value_or(parameter.name);
    const bool is_query = contains(parameter.name, ".q_proj.");
    if (!is_query && !contains(parameter.name, ".k_proj.")) continue;
    // Meta rotates neighbouring rows together. The others pair a head's two halves.
    const int64_t heads = is_query ? model.heads : model.query_groups;
    parameter = with_rows_permuted(parameter, {heads, model.head_size / 2, 2}, {0, 2, 1});
  }
}

std::optional<Architecture> architecture_in_modelscope_config(const Settings& config) {
  using enum Feature;
  if (config.text("model_type") != "gpt3") return std::nullopt;
  // The defaults are those of ModelScope's GPT3Config.
  const ConfigKeys keys{.sizes = {{"num_hidden_layers", &Architecture::layers, SizeKey::kRequired},
                                  {"hidden_size", &Architecture::hidden_size, SizeKey::kRequired},
                                  {"num_attention_heads", &Architecture::heads, SizeKey::kRequired},
                                  {"kv_channels", &Architecture::head_size},
                                  {"max_position_embeddings", &Architecture::max_positions, 2048}},
                        .norm_epsilon = {"layernorm_epsilon", 1e-12},
                        .refused = {{"apply_residual_connection_post_layernorm", false}}};
  Architecture model = read_keys(config, keys, {kLearnedPositions, kLayerNorm, kPlainMlp});
  model.vocabulary = config.count("vocab_size");
  model.has_tanh_gelu = !config.has("bias_gelu_fusion") || config.is_set("bias_gelu_fusion");
  model.is_tied = true;
  return model;
}

}  // namespace reshard
