// transformers 5 keeps a layer's experts in two stacked tensors, but saves most families with
// tensors of their own for each expert, and that is what vLLM and transformers 4 load.
#pragma once

#include <optional>
#include <vector>

#include "core/checkpoint.h"

namespace reshard {

enum class ExpertNames : uint8_t {
  kQwen,     ///< mlp.experts.N.gate_proj, up_proj, down_proj
  kMixtral,  ///< block_sparse_moe.experts.N.w1, w3, w2
};

/// How save_pretrained names them for a config's model_type; unset if it leaves them stacked.
std::optional<ExpertNames> expert_names_for(std::string_view model_type);
/// How these weights name them; unset if they have no separate experts.
std::optional<ExpertNames> expert_names_in(std::span<const NamedTensor> weights);

/// Returns whether there were any to split. Throws Malformed if their shapes do not fit.
bool split_experts(std::vector<NamedTensor>& weights, ExpertNames names);
bool split_experts(std::vector<Parameter>& parameters, ExpertNames names);

/// Between the two ways of naming separate experts and their router.
std::string with_mixtral_names(const std::string& qwen_name);
std::string with_qwen_names(const std::string& mixtral_name);

/// A published model's parameters as transformers 5 runs them. Unset if those are the same.
std::optional<std::vector<Parameter>> with_stacked_experts(const Checkpoint& checkpoint);

bool has_stacked_experts(std::span<const NamedTensor> weights);

}  // namespace reshard
