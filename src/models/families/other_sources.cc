#include "models/families/other_sources.h"

#include "models/families/config.h"

namespace reshard {

Architecture architecture_in_params(const Settings& params) {
  using enum Feature;
  const ConfigKeys keys{.sizes = {{"n_layers", &Architecture::layers, SizeKey::kRequired},
                                  {"dim", &Architecture::hidden_size, SizeKey::kRequired},
                                  {"n_heads", &Architecture::heads, SizeKey::kRequired},
                                  {"n_kv_heads", &Architecture::query_groups},
                                  {"head_dim", &Architecture::head_size}},
                        .numbers = {{"norm_eps", &Architecture::norm_epsilon, 1e-5}},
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

std::optional<Architecture> architecture_in_modelscope_config(const Settings& config) {
  using enum Feature;
  if (config.text("model_type") != "gpt3") return std::nullopt;
  // The defaults are those of ModelScope's GPT3Config.
  const ConfigKeys keys{.sizes = {{"num_hidden_layers", &Architecture::layers, SizeKey::kRequired},
                                  {"hidden_size", &Architecture::hidden_size, SizeKey::kRequired},
                                  {"num_attention_heads", &Architecture::heads, SizeKey::kRequired},
                                  {"kv_channels", &Architecture::head_size},
                                  {"max_position_embeddings", &Architecture::max_positions, 2048}},
                        .numbers = {{"layernorm_epsilon", &Architecture::norm_epsilon, 1e-12}},
                        .refused = {{"apply_residual_connection_post_layernorm", false}}};
  Architecture model = read_keys(config, keys, {kLearnedPositions, kLayerNorm, kPlainMlp});
  model.vocabulary = config.count("vocab_size");
  model.has_tanh_gelu = !config.has("bias_gelu_fusion") || config.is_set("bias_gelu_fusion");
  model.is_tied = true;
  return model;
}

}  // namespace reshard
