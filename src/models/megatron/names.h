// The names in a Megatron GPT model: their spellings, their numbering and their order.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Which modules a job builds its layers from. That decides the names of their parameters.
enum class Spelling : uint8_t {
  kLocal,              ///< Megatron core's own modules.
  kTransformerEngine,  ///< Each norm is part of the linear layer that follows it.
  kGroupedExperts,     ///< Like Transformer Engine's, and a layer's experts share their modules.
  kLegacy,             ///< The model from before Megatron core.
};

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
/// Whether a parameter lies on the experts' own grid of ranks. Shared experts do not.
bool is_of_experts(std::string_view name);
bool is_word_embedding(std::string_view name);
bool is_output_layer(std::string_view name);
bool is_final_norm(std::string_view name);
/// Whether an optimizer would have this parameter, which it does not for a buffer.
bool is_trainable(const Parameter& parameter);

int64_t count_layers(std::span<const Parameter> parameters);
int64_t count_experts(std::span<const Parameter> parameters);

Spelling spelling_of(std::span<const Parameter> parameters);

/// Renames from any spelling to the local one. A legacy model needs `modernize_qkv` first.
void spell_as_local(std::vector<Parameter>& parameters);
/// Renames from the local spelling to any other but the legacy one.
void spell_as(Spelling spelling, std::vector<Parameter>& parameters);
/// Renames from the local spelling to the keys under which a job of `spelling` saves in torch_dist.
void spell_as_stored(Spelling spelling, std::vector<Parameter>& parameters);
/// Brings the rows of a legacy model's QKV weights from the order of `version` into today's.
void modernize_qkv(std::vector<Parameter>& parameters, double version, int64_t heads);

/// Gives the modules that save an `_extra_state` and are made together with this parameter.
std::vector<std::string> modules_with_state(const std::string& name, Spelling spelling);

/// Whether the functions above know every spelling of a parameter. Mamba, the delta net, latent
/// attention, multi-token prediction and the towers of a multimodal model have rules of their own.
bool has_known_spellings(const std::string& name);

/// Sorts into the order of named_parameters(). An optimizer that saves no names goes by that order.
void sort_as_registered(std::vector<Parameter>& parameters);
/// Whether `sort_as_registered` knows where a parameter belongs.
bool has_known_position(const std::string& name);

}  // namespace reshard
