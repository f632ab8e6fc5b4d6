// GPT-MoE keeps each expert of each tensor rank in a file of its own, as a bare state dict:
//
//   layer_K_expert_X_mp_rank_TT_model_states.pt
//
// K counts only the layers that have experts. The rest of the model is in mp_rank_TT/model_rng.pt,
// or in early versions in the usual rank files.
#pragma once

#include "core/plan.h"
#include "state/settings.h"
#include "storage/files.h"

namespace reshard {

/// Each router has this in its name.
inline constexpr std::string_view kRouterPart = ".deepspeed_moe.gate.";
/// The key of config.json with which the tensor ranks cut the experts too.
inline constexpr std::string_view kCutExpertsKey = "enable_expert_tensor_parallelism";

bool is_expert_file(std::string_view file_name);
/// Whether a tensor lies in an expert's file.
bool is_in_expert_file(std::string_view name);

/// Lists the files of a tensor rank's experts. `dense` is what its other file holds, whose routers
/// tell how many there are. Throws if one is missing, or if the folder has any more.
std::vector<Location> expert_files(const Folder& folder, int64_t rank,
                                   std::span<const Parameter> dense);

/// Whether the ranks have cut the experts, if one rank's share shows it. Otherwise each has them
/// whole.
std::optional<bool> has_cut_experts(std::span<const Parameter> share, int64_t ranks);
/// Gives the rules to add to the built-in ones, which cut the experts.
std::vector<Rule> expert_rules(bool are_cut);

/// Takes the experts out of a tensor rank's weights, and gives their files in `folder`.
std::vector<Output> take_expert_files(std::vector<NamedTensor>& weights, int64_t rank,
                                      const Path& folder);

}  // namespace reshard
