#include "models/precision.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "models/transformers/live_model.h"
#include "state/names.h"

namespace reshard {
namespace {

/// Routers' biases, the decay of state-space layers and rotary frequencies.
bool is_float32_everywhere(std::string_view name) {
  return std::ranges::any_of(split(name, '.'), [](const std::string& part) {
    return is_one_of(part, {"e_score_correction_bias", "expert_bias", "moe_statics", "A_log",
                            "dt_bias", "inv_freq"});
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

Float32Tensors::Float32Tensors(const Checkpoint& checkpoint, const Settings& config) {
  // A model with remote code may wrap a language model that the table has.
  for (const Settings& section : {config, config.section("text_config")}) {
    std::vector<transformers::ClassFacts> classes =
        transformers::classes_of(section.text("model_type"));
    if (classes.empty()) continue;
    const std::optional<transformers::LiveModel> live =
        transformers::live_model_of(checkpoint, section);
    model_ = live ? live->model
                  : transformers::Model(classes[0], section, checkpoint.origin.path.string());
    return;
  }
}

bool Float32Tensors::is_listed(const Parameter& parameter, DType dtype) const {
  if (!model_) return false;
  std::vector<Parameter> live{{.name = plain_name(parameter.name), .weight = parameter.weight}};
  const auto is_in_name = [&](std::string_view part) { return contains(live[0].name, part); };
  bool is_respelled = false;
  for (const transformers::Scope& scope : model_->scopes()) {
    const transformers::ClassFacts& facts = scope.facts;
    if (facts.float32.empty() && facts.not_float16.empty()) continue;
    if (!std::exchange(is_respelled, true)) to_live(*model_, live);
    if (std::ranges::any_of(facts.float32, is_in_name) ||
        (dtype != DType::kBFloat16 && std::ranges::any_of(facts.not_float16, is_in_name)))
      return true;
  }
  return false;
}

bool Float32Tensors::has(const Parameter& parameter, DType dtype) const {
  return is_float32_everywhere(parameter.name) || is_listed(parameter, dtype);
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
