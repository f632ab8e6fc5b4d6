#include "models/precision.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace reshard {
namespace {

struct Float32Modules {
  /// Empty for every model. A type stands for that of its text part too, such as `dots3_note_text`.
  std::string_view model_types;
  /// Each is one or more whole components of a name.
  std::string_view modules;
  /// These overflow in float16, and are fine in bfloat16.
  bool is_only_for_float16 = false;
};

/// The first row has routers' biases, the decay of state-space layers and rotary frequencies. The
/// others follow `_keep_in_fp32_modules` and `_keep_in_fp32_modules_strict` of transformers 5.27.
constexpr auto kFloat32Modules = std::to_array<Float32Modules>({
    {"", "e_score_correction_bias expert_bias moe_statics A_log dt_bias inv_freq"},
    {"axk1 axk2 bailing_hybrid beam deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 "
     "dots3_note ernie4_5_moe ernie4_5_vl_moe exaone_moe flint glm4_moe glm4_moe_lite "
     "glm4v_moe glm5_next glm_moe_dsa hy_v3 hy_v4 hy_v4_vl inkling2 inkling2_loop kimi_linear "
     "mimo_v2_flash minicpm5_moe mistral_large4 muse_spark nemotron_h solar_open unlimited_ocr",
     "gate.weight"},
    {"deepseek_v4",
     "attn_hc ffn_hc hc_head sinks position_bias q_a_norm kv_norm input_layernorm "
     "post_attention_layernorm norm"},
    {"hy_v4 hy_v4_vl", "fn scale base hc_fn hc_scale hc_base weights_proj k_norm sinks lm_head"},
    {"bailing_hybrid glm5_next", "conv1d A_log dt_bias"},
    {"kimi_linear", "dt_bias"},
    {"afmoe", "expert_bias"},
    {"ernie4_5_moe ernie4_5_vl_moe", "e_score_correction_bias"},
    {"glm5_next", "attn_hc.base attn_hc.scale ffn_hc.base ffn_hc.scale"},
    {"inkling inkling_mm_model", "attn_sconv mlp_sconv k_sconv v_sconv gate.global_scale"},
    {"inkling2 inkling2_loop",
     "attention_input final_input mlp_input post_attention_convolution post_mlp_convolution "
     "sconv.conv1d"},
    {"inkling2_loop", "forget_gate_proj message_gate_proj message_input"},
    {"ergo",
     "attention_residual_gate feedforward_residual_gate embed_tokens mlp.gate.linear.weight "
     "norm input_layernorm post_attention_layernorm pre_feedforward_layernorm "
     "post_feedforward_layernorm post_expert_norm q_norm k_norm"},
    {"muse_spark", "post_attention_residual_gate post_feedforward_residual_gate"},
    {"mistral_large4", "rotary_emb"},
    {"apertus1p5", "audio_tokenizer vision_tokenizer"},
    {"cohere_asr_v2", "alignment_head"},
    {"gradium_phonon_tts pocket_tts", "freqs latent_mean latent_std"},
    {"nemo_speechlm", "audio_tower multi_modal_projector"},
    {"voxtral", "embed_positions"},
    {"kyutai_speech_to_text", "codec_model"},
    {"openai_privacy_filter flint", "sinks"},
    {"t5 mt5 umt5 udop pop2piano", "wo", true},
    {"gpt_oss afmoe", "input_layernorm post_attention_layernorm norm", true},
    {"afmoe", "pre_mlp_layernorm post_mlp_layernorm q_norm k_norm", true},
    {"deepseek_v32 glm_moe_dsa axk2 mistral_large4", "indexer.weights_proj", true},
    {"inkling2_loop",
     "q_message_gate.down_proj k_message_gate.down_proj v_message_gate.down_proj "
     "mlp_message_gate.down_proj",
     true},
    {"deepseek_v4",
     "compressor.kv_proj compressor.gate_proj indexer.kv_proj indexer.gate_proj "
     "scorer.weights_proj",
     true},
    {"longcat_flash", "classifier.weight", true},
    {"rwkv", "time_decay time_first", true},
    {"blip-2 instructblip instructblipvideo", "query_tokens", true},
    {"blip-2", "qformer", true},
});
bool is_listed(std::string_view word, std::string_view list) {
  return contains(formatted(" {} ", list), formatted(" {} ", word));
}

bool has_module_of(std::string_view name, const Float32Modules& row) {
  const std::string dotted_name = formatted(".{}.", name);
  return std::ranges::any_of(split(row.modules, ' '), [&](const std::string& module) {
    return contains(dotted_name, "." + module + ".");
  });
}

std::string_view parent_name(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

/// The words that bitsandbytes, GPTQ, AWQ, compressed-tensors, MLX, AQLM, SqueezeLLM, EXL3 and FP8
/// recipes use.
bool names_scale_or_table(std::string_view leaf) {
  constexpr std::array kWords{"scale", "absmax",   "amax",   "quant_map",    "zero", "offset",
                              "SCB",   "codebook", "biases", "lookup_table", "suh",  "svh"};
  return std::ranges::any_of(kWords, [&](const char* word) { return contains(leaf, word); });
}

/// ModelOpt keeps a layer's scales in modules of their own, such as `weight_quantizer`.
std::string_view owner_of_scale(std::string_view name) {
  const std::string_view parent = parent_name(name);
  return parent.ends_with("_quantizer") ? parent_name(parent) : parent;
}

bool has_type_of_codes(const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  return tensor.rank() > 0 && dtype != DType::kBool &&
         width_of(dtype) <= (is_floating(dtype) ? 1 : 4);
}

}  // namespace

bool stays_float32(std::string_view name, std::string_view model_type, DType dtype) {
  return has_module_of(name, kFloat32Modules[0]) || is_listed_as_float32(name, model_type, dtype);
}

bool is_listed_as_float32(std::string_view name, std::string_view model_type, DType dtype) {
  if (model_type.ends_with("_text")) model_type = model_type.substr(0, model_type.rfind('_'));
  return std::ranges::any_of(kFloat32Modules, [&](const Float32Modules& row) {
    return !row.model_types.empty() && is_listed(model_type, row.model_types) &&
           (!row.is_only_for_float16 || dtype != DType::kBFloat16) && has_module_of(name, row);
  });
}

std::unordered_map<std::string, NamedTensor> quantized_tensors(
    std::span<const NamedTensor> weights) {
  const auto is_scale = [](std::string_view name) {
    return names_scale_or_table(name.substr(parent_name(name).size()));
  };
  // Scales lie beside their codes in one module, or below the codes' own name. The second way also
  // finds bitsandbytes' codes when they are stored under a floating type.
  std::unordered_multimap<std::string_view, const NamedTensor*> codes_by_owner;
  for (const NamedTensor& weight : weights) {
    if (is_scale(weight.name)) continue;
    codes_by_owner.emplace(weight.name, &weight);
    if (has_type_of_codes(weight.tensor)) codes_by_owner.emplace(parent_name(weight.name), &weight);
  }
  std::unordered_map<std::string, NamedTensor> quantized;
  for (const NamedTensor& weight : weights) {
    if (!is_scale(weight.name)) continue;
    const auto [first, last] = codes_by_owner.equal_range(owner_of_scale(weight.name));
    if (first == last) continue;
    quantized.emplace(weight.name, *first->second);
    if (quantized.contains(first->second->name)) continue;
    for (auto codes = first; codes != last; ++codes)
      quantized.emplace(codes->second->name, *codes->second);
  }
  return quantized;
}

}  // namespace reshard
