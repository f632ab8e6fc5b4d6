// The names in a Megatron GPT model: their spellings, their numbering and their order.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

enum class Spelling : uint8_t {
  kLocal,
  kTransformerEngine,  ///< Norms are part of the linear layer that follows them.
  kGroupedExperts,     ///< The same, and a layer's experts share modules.
  kLegacy,
};

/// A number within a name.
struct Numbered {
  std::string prefix;
  int64_t number = 0;
  std::string suffix;

  std::string with(int64_t other) const { return formatted("{}{}{}", prefix, other, suffix); }
};

/// Of the stack that pipeline stages share out.
std::optional<Numbered> layer_in(std::string_view name);
std::optional<Numbered> expert_in(std::string_view name);
/// Whether it lies on the experts' own grid of ranks. Shared experts do not.
bool is_of_experts(std::string_view name);
bool is_word_embedding(std::string_view name);
bool is_output_layer(std::string_view name);
bool is_final_norm(std::string_view name);
/// Whether an optimizer would have it, as opposed to a buffer.
bool is_trainable(const Parameter& parameter);

int64_t count_layers(std::span<const Parameter> parameters);
int64_t count_experts(std::span<const Parameter> parameters);

Spelling spelling_of(std::span<const Parameter> parameters);

/// From any spelling. A legacy model's QKV rows must be in today's order.
void spell_as_local(std::vector<Parameter>& parameters);
/// From the local spelling, to any but the legacy one.
void spell_as(Spelling spelling, std::vector<Parameter>& parameters);
/// From the local spelling to that of torch_dist, which differs from the model's in `spelling`.
void spell_as_stored(Spelling spelling, std::vector<Parameter>& parameters);

/// The modules that save an `_extra_state` and are made together with this parameter.
std::vector<std::string> modules_with_state(const std::string& name, Spelling spelling);

/// Whether `sort_as_registered` knows where a parameter belongs.
bool has_known_position(const std::string& name);
/// Whether the functions above know every spelling of a parameter. Mamba, the delta net, latent
/// attention, multi-token prediction and the towers of a multimodal model have rules of their own.
bool has_known_spellings(const std::string& name);
/// Into the order of named_parameters(), which an optimizer without names goes by.
void sort_as_registered(std::vector<Parameter>& parameters);

}  // namespace reshard
