#include "models/decoder/meta.h"

#include "base/text.h"
#include "models/decoder/fusion.h"
#include "models/name_map.h"

namespace reshard {

Architecture architecture_in_params(const Settings& params) {
  Architecture model{.layers = params.required_count("n_layers"),
                     .hidden_size = params.required_count("dim"),
                     .heads = params.required_count("n_heads"),
                     .norm_epsilon = params.number("norm_eps").value_or(1e-5),
                     .rope_base = params.number("rope_theta").value_or(1e4),
                     .window = params.count("sliding_window").value_or(0),
                     .source = params.where()};
  model.query_groups = params.count("n_kv_heads").value_or(model.heads);
  model.head_size = params.count("head_dim").value_or(model.hidden_size / model.heads);
  // The factor is 8 or 32, depending on the model.
  if (!params.is_set("use_scaled_rope")) model.rope_scaling = 1;
  for (const char* key : {"moe", "moe_args", "use_qk_norm", "yarn", "quantization_args"}) {
    if (params.is_set(key)) model.obstacles.emplace_back(key);
  }
  return model;
}

void from_meta(std::vector<Parameter>& parameters, const Architecture& architecture) {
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
    // torchtitan keeps these three projections in a module of their own.
    parameter.name = replaced(parameter.name, ".attention.qkv_linear.", ".attention.");
    parameter.name = names.forward(parameter.name).value_or(parameter.name);
    const bool is_query = contains(parameter.name, ".q_proj.");
    if (!is_query && !contains(parameter.name, ".k_proj.")) continue;
    // Meta rotates neighbouring rows together, and the others a head's two halves.
    const int64_t heads = is_query ? architecture.heads : architecture.query_groups;
    parameter = with_rows_permuted(parameter, {heads, architecture.head_size / 2, 2}, {0, 2, 1});
  }
}

}  // namespace reshard
