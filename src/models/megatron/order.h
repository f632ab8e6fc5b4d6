// The order in which a Megatron model registers its parameters. An optimizer that saves no names
// goes by that order.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Where a linear layer has the norm that is fused into it. Transformer Engine has it first.
enum class FusedNormOrder : uint8_t { kFirst, kLast };

/// Sorts into the order of named_parameters().
void sort_as_registered(std::vector<Parameter>& parameters,
                        FusedNormOrder norms = FusedNormOrder::kFirst);
/// Whether `sort_as_registered` knows where a parameter belongs.
bool has_known_position(const std::string& name);

/// Moves each expert to the first expert of its layer. All other parameters keep their order.
void gather_experts(std::vector<Parameter>& parameters);

}  // namespace reshard
