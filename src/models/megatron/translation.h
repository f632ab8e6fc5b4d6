// Translates between the names of a Megatron model and the common names, by the table of blocks.
#pragma once

#include "models/blocks/architecture.h"

namespace reshard {

/// Takes the parameters of a language model in any spelling.
void megatron_to_common(std::vector<Parameter>& parameters, const Architecture& model);

/// Gives the local spelling. `has_tower` says whether the language model is part of a larger one.
void megatron_from_common(std::vector<Parameter>& parameters, const Architecture& model,
                          bool has_tower);

}  // namespace reshard
