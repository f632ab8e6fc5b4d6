#include "models/adapter.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/text.h"

namespace reshard {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kSavedWhole = "modules_to_save";

/// The attributes in which peft's methods keep their weights.
bool is_adapter_module(std::string_view part) {
  constexpr std::array kStems{"lora_",
                              "ia3_l",
                              "hada_",
                              "lokr_",
                              "oft_",
                              "boft_",
                              "vera_",
                              "vblora_",
                              "hra_",
                              "fourierft_",
                              "trainable_tokens_",
                              "ln_tuning_layers"};
  return part == kSavedWhole ||
         std::ranges::any_of(kStems, [&](const char* stem) { return part.starts_with(stem); });
}

/// In a live model each such attribute is a dict by the adapter's name, which for any method is
/// "default" unless the user chose another.
std::optional<size_t> position_of_adapter_name(const std::vector<std::string>& parts) {
  for (size_t i = 1; i < parts.size(); ++i) {
    if (parts[i] == "default" ||
        (is_adapter_module(parts[i - 1]) && !is_one_of(parts[i], {"weight", "bias"})))
      return i;
  }
  return std::nullopt;
}

std::string saved_name(std::vector<std::string> parts, size_t name_position) {
  const std::string& module_name = parts[name_position - 1];
  if (module_name == "lora_magnitude_vector") parts.resize(name_position + 1);
  const auto name = parts.begin() + static_cast<std::ptrdiff_t>(name_position);
  parts.erase(module_name == kSavedWhole ? name - 1 : name, name + 1);
  return join(parts, ".");
}

}  // namespace

bool is_adapter(std::span<const NamedTensor> weights) {
  return std::ranges::any_of(weights, [](const NamedTensor& weight) {
    const std::vector<std::string> parts = split(weight.name, '.');
    return weight.name.starts_with(kPeftPrefix) &&
           (is_added_by_adapter(weight.name) || position_of_adapter_name(parts));
  });
}

std::vector<std::string> keep_only_adapter(std::vector<NamedTensor>& weights,
                                           std::string_view trained_biases) {
  std::vector<NamedTensor> kept;
  std::vector<std::string> left_out;
  std::set<std::string> adapters;
  for (const auto& [name, tensor] : weights) {
    const std::vector<std::string> parts = split(name, '.');
    if (const std::optional<size_t> position = position_of_adapter_name(parts)) {
      adapters.insert(parts[*position]);
      kept.push_back({saved_name(parts, *position), tensor});
    } else if ((trained_biases == "all" && name.ends_with(".bias") &&
                !contains(name, ".original_module.")) ||
               (trained_biases == "lora_only" && name.ends_with(".base_layer.bias"))) {
      kept.push_back({name, tensor});
    } else {
      left_out.push_back(name);
    }
  }
  if (adapters.empty()) return {};
  if (adapters.size() > 1) {
    throw ambiguous("the model has more than one adapter: {}",
                    abridged(std::vector(adapters.begin(), adapters.end())))
        .with_hint(formatted("pick one, as in --include '*.{}*'", *adapters.begin()));
  }
  weights = std::move(kept);
  return left_out;
}

bool is_added_by_adapter(std::string_view name) {
  return std::ranges::any_of(split(name, '.'), is_adapter_module);
}

std::string base_name_of(std::string_view adapter_tensor) {
  if (adapter_tensor.starts_with(kPeftPrefix)) adapter_tensor.remove_prefix(kPeftPrefix.size());
  std::vector<std::string> parts = split(adapter_tensor, '.');
  std::erase(parts, "base_layer");
  std::erase(parts, "token_adapter");
  if (const auto added = std::ranges::find_if(parts, is_adapter_module); added != parts.end()) {
    parts.erase(added, parts.end());
    parts.emplace_back("weight");
  }
  return join(parts, ".");
}

}  // namespace reshard
