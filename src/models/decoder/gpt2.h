// transformers' GPT-2, whose layers keep their matrices transposed and their QKV in one.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Both translate between it and the names in architecture.h.
void from_gpt2(std::vector<Parameter>& parameters);
void to_gpt2(std::vector<Parameter>& parameters);

}  // namespace reshard
