// The built-in partition rules, which say how known models are cut over tensor-parallel ranks.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Whose code named a model's tensors. ModelScope's GPT-3 has Megatron's legacy names.
enum class NameScheme : uint8_t { kUnknown, kMegatronCore, kMegatronLegacy, kGlm, kPlug, kMeta };

NameScheme name_scheme_of(std::span<const Parameter> parameters);

/// Gives the checkpoint's own rules, and then the built-in ones. `parameters` may be one rank's.
std::vector<Rule> rules_for(const Checkpoint& checkpoint, std::span<const Parameter> parameters);

/// Gives rules for a model with unknown names that is built from Megatron's legacy modules. For any
/// other model it gives none.
std::vector<Rule> rules_by_megatron_modules(const Checkpoint& checkpoint,
                                            std::span<const Parameter> parameters);

/// Gives Megatron's number for the order of the rows in a legacy QKV weight, if the checkpoint
/// tells. 0 is [3, heads, head size], 1 is [heads, head size, 3], and later ones are [heads, 3,
/// head size].
std::optional<double> known_qkv_version(const Checkpoint& checkpoint,
                                        std::span<const Parameter> parameters);
/// Gives that number too, and throws if the checkpoint does not tell.
double qkv_version(const Checkpoint& checkpoint, std::span<const Parameter> parameters);

}  // namespace reshard
