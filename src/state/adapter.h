// PEFT adapters. An adapter's weight has two names:
//
//   in the live model, and in its optimizer   ….q_proj.lora_A.default.weight
//   as peft saves it                          ….q_proj.lora_A.weight
#pragma once

#include <set>
#include <vector>

#include "core/state_dict.h"
#include "state/settings.h"

namespace reshard {

bool is_adapter(std::span<const NamedTensor> weights);

/// The names of the adapters, such as "default". Empty if the weights have peft's saved names.
std::set<std::string> live_adapters_in(std::span<const NamedTensor> weights);
/// Whether the weights of a peft model include the frozen layers of its base.
bool holds_base_model(std::span<const NamedTensor> weights);

/// The name under which peft saves a tensor of a live model. Unset if it is not the adapter's, or
/// if peft does not save it.
std::optional<std::string> saved_adapter_name(std::string_view live_name);
/// The inverse, for an adapter that is called "default". `config` is the adapter_config.json.
std::string live_adapter_name(std::string_view saved_name, const Settings& config);

/// Throws unless peft's save of these live weights differs from them only in the names.
void require_savable_adapter(std::span<const NamedTensor> weights, const Settings& config);
/// peft saves a frozen embedding with the LoRA that adapts it. This names one that is not there.
std::optional<std::string> missing_embedding_in(std::span<const NamedTensor> weights);

/// A whole peft model's state dict has the frozen base too, and the adapter's name in its keys.
/// This leaves what peft saves of it, and returns the names left out. `config` is the
/// adapter_config.json, or empty if there is none. With `saves_embeddings` the base's input and
/// output embeddings stay, as they must once tokens were added.
std::vector<std::string> keep_only_adapter(std::vector<NamedTensor>& weights,
                                           const Settings& config, bool saves_embeddings);

/// The number of tokens in a model's input embedding, under peft's names or its own.
std::optional<int64_t> embedding_rows_in(std::span<const NamedTensor> weights);
/// As opposed to a module that is saved whole.
bool is_added_by_adapter(std::string_view name);

/// The name in the base model of the weight that an adapter's tensor changes or replaces.
std::string base_name_of(std::string_view adapter_tensor);

}  // namespace reshard
