// transformers 5 keeps a layer's experts in two stacked tensors, but saves most families with
// tensors of their own for each expert, and that is what vLLM and transformers 4 load.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

enum class ExpertNames : uint8_t {
  kQwen,     ///< mlp.experts.N.gate_proj, up_proj, down_proj
  kMixtral,  ///< block_sparse_moe.experts.N.w1, w3, w2
};

/// Gives the names that save_pretrained uses for a model_type, or nothing if it saves the stacks.
std::optional<ExpertNames> expert_names_for(std::string_view model_type);
/// Gives the names that these weights use, or nothing if they have no separate experts.
std::optional<ExpertNames> expert_names_in(std::span<const NamedTensor> weights);

/// Gives each stacked expert tensors of its own, and returns whether there were any stacks. Throws
/// Malformed if the shapes of a layer's two stacks do not fit each other.
bool split_experts(std::vector<NamedTensor>& weights, ExpertNames names);
bool split_experts(std::vector<Parameter>& parameters, ExpertNames names);

/// Gives a published model's parameters as transformers 5 runs them, or nothing if they already
/// are.
std::optional<std::vector<Parameter>> with_stacked_experts(const Checkpoint& checkpoint);

bool has_stacked_experts(std::span<const NamedTensor> weights);

}  // namespace reshard
