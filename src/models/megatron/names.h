// What the names in a Megatron model say about a parameter, in any spelling.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// A name, taken apart around a number in it.
struct Numbered {
  std::string prefix;
  int64_t number = 0;
  std::string suffix;

  std::string with(int64_t other) const { return formatted("{}{}{}", prefix, other, suffix); }
};

/// Finds the number of a layer, if the name is in the stack that pipeline stages share out.
std::optional<Numbered> layer_in(std::string_view name);
/// Finds the number of a routed expert.
std::optional<Numbered> expert_in(std::string_view name);

/// The layer within a step of multi-token prediction, as the model and as torch_dist call it.
inline constexpr std::string_view kMtpLayer = "mtp_model_layer.";
inline constexpr std::string_view kStoredMtpLayer = "transformer_layer.";

/// A name, taken apart after its innermost layer. That may be one of a tower or of multi-token
/// prediction too.
struct InLayer {
  /// This ends in a dot, and is empty for a name that is in no layer.
  std::string_view layer;
  std::string_view rest;
};
InLayer in_any_layer(std::string_view name);

bool is_of_mtp(std::string_view name);
bool is_of_tower(std::string_view name);
/// Whether a parameter lies on the experts' own grid of ranks. Shared experts do not.
bool is_of_experts(std::string_view name);
bool is_word_embedding(std::string_view name);
bool is_output_layer(std::string_view name);
bool is_final_norm(std::string_view name);
/// Whether an optimizer would have this parameter, which it does not for a buffer.
bool is_trainable(const Parameter& parameter);

bool has_name_with(std::span<const Parameter> parameters, std::string_view part);
int64_t count_layers(std::span<const Parameter> parameters);
int64_t count_experts(std::span<const Parameter> parameters);

}  // namespace reshard
