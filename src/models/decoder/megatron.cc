#include "models/decoder/megatron.h"

#include "base/text.h"
#include "models/decoder/fusion.h"
#include "models/name_map.h"
#include "state/parameters.h"

namespace reshard {
namespace {

const NameMap& names() {
  static const NameMap map{
      {"embedding.word_embeddings.@", "model.embed_tokens.@"},
      {"embedding.position_embeddings.@", "model.embed_positions.@"},
      {"decoder.final_layernorm.@", "model.norm.@"},
      {"output_layer.@", "lm_head.@"},
      {"decoder.layers.#.input_layernorm.@", "model.layers.#.input_layernorm.@"},
      {"decoder.layers.#.pre_mlp_layernorm.@", "model.layers.#.post_attention_layernorm.@"},
      {"decoder.layers.#.self_attention.linear_qkv.@", "model.layers.#.self_attn.qkv_proj.@"},
      {"decoder.layers.#.self_attention.linear_proj.@", "model.layers.#.self_attn.o_proj.@"},
      {"decoder.layers.#.self_attention.q_layernorm.@", "model.layers.#.self_attn.q_norm.@"},
      {"decoder.layers.#.self_attention.k_layernorm.@", "model.layers.#.self_attn.k_norm.@"},
      {"decoder.layers.#.mlp.linear_fc1.@", "model.layers.#.mlp.gate_up_proj.@"},
      {"decoder.layers.#.mlp.linear_fc2.@", "model.layers.#.mlp.down_proj.@"},
      {"decoder.layers.#.mlp.router.@", "model.layers.#.mlp.gate.@"},
      {"decoder.layers.#.mlp.experts.local_experts.#.linear_fc1.@",
       "model.layers.#.mlp.experts.#.gate_up_proj.@"},
      {"decoder.layers.#.mlp.experts.local_experts.#.linear_fc2.@",
       "model.layers.#.mlp.experts.#.down_proj.@"},
  };
  return map;
}

/// Each group of queries is followed by its key and its value, whatever the number of ranks.
Fusion qkv(const Architecture& model) {
  if (model.heads % model.query_groups != 0) {
    throw damaged("{}: {} heads cannot form {} groups", model.source, model.heads,
                  model.query_groups);
  }
  return {"qkv_proj",
          {{"q_proj", model.heads / model.query_groups}, {"k_proj"}, {"v_proj"}},
          model.query_groups};
}

Fusion mlp(const Architecture& model) {
  if (model.is_gpt2) return {"gate_up_proj", {{"up_proj"}}};
  return {"gate_up_proj", {{"gate_proj"}, {"up_proj"}}};
}

}  // namespace

void from_megatron(std::vector<Parameter>& parameters, const Architecture& architecture) {
  for (Parameter& parameter : parameters)
    parameter.name = names().forward(parameter.name).value_or(parameter.name);
  qkv(architecture).take_apart(parameters);
  mlp(architecture).take_apart(parameters);
}

void to_megatron(std::vector<Parameter>& parameters, const Architecture& architecture) {
  qkv(architecture).put_together(parameters);
  mlp(architecture).put_together(parameters);
  for (Parameter& parameter : parameters)
    parameter.name = names().backward(parameter.name).value_or(parameter.name);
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

}  // namespace reshard
