// PEFT adapters. An adapter's weight has two names:
//
//   in the live model, and in its optimizer   ….q_proj.lora_A.default.weight
//   as peft saves it                          ….q_proj.lora_A.weight
#pragma once

#include "state/settings.h"

namespace reshard {

/// Whether the weights are those of a peft model, with or without its base model.
bool is_adapter(std::span<const NamedTensor> weights);

/// The names of the adapters in a live model, such as "default". The set is empty for weights that
/// have peft's saved names, since those omit the adapter's name.
std::set<std::string> live_adapters_in(std::span<const NamedTensor> weights);
/// Whether the weights of a peft model include the frozen layers of its base.
bool holds_base_model(std::span<const NamedTensor> weights);

/// The name under which peft saves a tensor of a live model. Unset if the tensor does not belong to
/// the adapter, or if peft does not save it.
std::optional<std::string> saved_adapter_name(std::string_view live_name);
/// The live model's name for a tensor that peft saved, if the adapter is called "default". `config`
/// is the adapter_config.json.
std::string live_adapter_name(std::string_view saved_name, const Settings& config);

/// Throws unless peft's save of these live weights differs from them only in the names.
void require_savable_adapter(std::span<const NamedTensor> weights, const Settings& config);
/// peft saves a frozen embedding together with the LoRA that adapts it. This returns the name of
/// such an embedding if `weights` lack it.
std::optional<std::string> missing_embedding_in(std::span<const NamedTensor> weights);

/// Reduces a whole peft model's state dict to what peft saves, under the saved names. Returns the
/// names that it left out. `config` is the adapter_config.json, or empty if there is none. With
/// `saves_embeddings` the base's embedding and head stay, as they must once tokens were added.
std::vector<std::string> keep_only_adapter(std::vector<NamedTensor>& weights,
                                           const Settings& config, bool saves_embeddings);

/// The number of tokens in a model's input embedding, under peft's names or its own.
std::optional<int64_t> embedding_rows_in(std::span<const NamedTensor> weights);
/// Whether a tensor lies in a module that peft added to the model, such as lora_A.
bool is_added_by_adapter(std::string_view name);

/// The name in the base model of the weight that an adapter's tensor changes or replaces.
std::string base_name_of(std::string_view adapter_tensor);

}  // namespace reshard
