#include "models/decoder/gpt2.h"

#include "base/text.h"
#include "models/decoder/fusion.h"
#include "models/name_map.h"
#include "state/parameters.h"

namespace reshard {
namespace {

const NameMap& gpt2_names() {
  static const NameMap map{
      {"transformer.wte.@", "model.embed_tokens.@"},
      {"transformer.wpe.@", "model.embed_positions.@"},
      {"transformer.ln_f.@", "model.norm.@"},
      {"transformer.h.#.ln_1.@", "model.layers.#.input_layernorm.@"},
      {"transformer.h.#.ln_2.@", "model.layers.#.post_attention_layernorm.@"},
      {"transformer.h.#.attn.c_attn.@", "model.layers.#.self_attn.qkv_proj.@"},
      {"transformer.h.#.attn.c_proj.@", "model.layers.#.self_attn.o_proj.@"},
      {"transformer.h.#.mlp.c_fc.@", "model.layers.#.mlp.up_proj.@"},
      {"transformer.h.#.mlp.c_proj.@", "model.layers.#.mlp.down_proj.@"},
  };
  return map;
}

Fusion qkv() { return {"qkv_proj", {{"q_proj"}, {"k_proj"}, {"v_proj"}}}; }

void transpose_layers(std::vector<Parameter>& parameters) {
  for (Parameter& parameter : parameters) {
    if (parameter.name.starts_with("model.layers.") && shape_of(parameter).size() == 2)
      parameter = transformed(parameter, [](const Tensor& one) { return one.permute({1, 0}); });
  }
}

}  // namespace

void from_gpt2(std::vector<Parameter>& parameters) {
  for (Parameter& parameter : parameters) {
    // The published files lack the prefix.
    const std::string full = "transformer." + replaced(parameter.name, "transformer.", "");
    parameter.name = gpt2_names().forward(full).value_or(parameter.name);
  }
  transpose_layers(parameters);
  qkv().take_apart(parameters);
}

void to_gpt2(std::vector<Parameter>& parameters) {
  qkv().put_together(parameters);
  transpose_layers(parameters);
  for (Parameter& parameter : parameters)
    parameter.name = gpt2_names().backward(parameter.name).value_or(parameter.name);
}

}  // namespace reshard
