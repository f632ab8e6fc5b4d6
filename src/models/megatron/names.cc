#include "models/megatron/names.h"

#include "base/text.h"

namespace reshard {
namespace {

constexpr std::string_view kDigits = "0123456789";

/// The number that starts at `at` and is a whole component, or ends the name.
std::optional<Numbered> number_at(std::string_view name, size_t at) {
  const size_t end = std::min(name.find_first_not_of(kDigits, at), name.size());
  const std::optional<int64_t> number = parse_count(name.substr(at, end - at));
  if (!number || *number > INT32_MAX || (end < name.size() && name[end] != '.'))
    return std::nullopt;
  return Numbered{std::string(name.substr(0, at)), *number, std::string(name.substr(end))};
}

int64_t count_numbers(std::span<const Parameter> parameters,
                      std::optional<Numbered> (*find)(std::string_view)) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    if (const auto found = find(parameter.name)) count = std::max(count, found->number + 1);
  }
  return count;
}

}  // namespace

std::optional<Numbered> layer_in(std::string_view name) {
  for (const std::string_view stack :
       {"decoder.layers.", "encoder.layers.", "language_model.encoder.layers.",
        "language_model.transformer.layers.", "language_model.decoder.layers."}) {
    if (name.starts_with(stack)) return number_at(name, stack.size());
  }
  return std::nullopt;
}

std::optional<Numbered> expert_in(std::string_view name) {
  constexpr std::string_view kList = ".local_experts.";
  if (const size_t at = name.find(kList); at != std::string::npos)
    return number_at(name, at + kList.size());
  if (!contains(name, ".experts.linear_fc")) return std::nullopt;
  return number_at(name, name.find_last_not_of(kDigits) + 1);
}

InLayer in_any_layer(std::string_view name) {
  constexpr std::string_view kStack = "layers.";
  const size_t stack = name.rfind(kStack);
  if (stack == name.npos) return {"", name};
  size_t end = name.find_first_not_of(kDigits, stack + kStack.size());
  if (end == name.npos || end == stack + kStack.size() || name[end] != '.') return {"", name};
  ++end;
  for (const std::string_view inner : {kMtpLayer, kStoredMtpLayer}) {
    if (name.substr(end).starts_with(inner)) end += inner.size();
  }
  return {name.substr(0, end), name.substr(end)};
}

bool is_of_mtp(std::string_view name) {
  return name.starts_with("mtp.") || name.starts_with("language_model.mtp.");
}

bool is_of_tower(std::string_view name) {
  return name.starts_with("vision_") || name.starts_with("visual.");
}

bool is_of_experts(std::string_view name) { return contains(name, ".experts."); }

bool is_word_embedding(std::string_view name) {
  return ends_in_component(name, "embedding.word_embeddings.weight");
}

bool is_output_layer(std::string_view name) {
  return ends_in_component(name, "output_layer.weight") ||
         name == "word_embeddings_for_head.weight";
}

bool is_final_norm(std::string_view name) {
  return (contains(name, ".final_layernorm.") || contains(name, ".final_norm.")) &&
         !is_of_mtp(name) && !is_of_tower(name);
}

bool is_trainable(const Parameter& parameter) {
  return parameter.kind != Parameter::Kind::kFrozen && parameter.weight &&
         is_floating(parameter.weight->dtype()) &&
         !is_one_of(parameter.name.substr(parameter.name.rfind('.') + 1),
                    {"inv_freq", "expert_bias", "local_tokens_per_expert"});
}

bool has_name_with(std::span<const Parameter> parameters, std::string_view part) {
  return std::ranges::any_of(parameters,
                             [&](const Parameter& one) { return contains(one.name, part); });
}

int64_t count_layers(std::span<const Parameter> parameters) {
  return count_numbers(parameters, layer_in);
}

int64_t count_experts(std::span<const Parameter> parameters) {
  return count_numbers(parameters, expert_in);
}

}  // namespace reshard
