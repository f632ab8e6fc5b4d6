// How the model families that we know are cut over tensor-parallel ranks.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

enum class Family : uint8_t { kUnknown, kMegatronCore, kMegatronLegacy, kGlm, kPlug, kMeta };

/// Told by the names. ModelScope's GPT-3 is a legacy Megatron model.
Family family_of(std::span<const Parameter> parameters);

/// The checkpoint's own rules, and then those of its family. `parameters` may be one rank's.
std::vector<Rule> rules_for(const Checkpoint& checkpoint, std::span<const Parameter> parameters);

/// For a model of no known family that is built from Megatron's modules. Empty for any other.
std::vector<Rule> rules_by_megatron_modules(const Checkpoint& checkpoint,
                                            std::span<const Parameter> parameters);

/// Megatron's number for the order of the rows in a legacy QKV weight: 0 is [3, heads, head size],
/// 1 is [heads, head size, 3], and later ones are [heads, 3, head size].
std::optional<double> known_qkv_version(const Checkpoint& checkpoint,
                                        std::span<const Parameter> parameters);
/// The same, but throws if it is not known.
double qkv_version(const Checkpoint& checkpoint, std::span<const Parameter> parameters);

}  // namespace reshard
