// Megatron's GPT model, in the local spelling.
#pragma once

#include "models/decoder/architecture.h"

namespace reshard {

/// Both translate between it and the names in architecture.h.
void from_megatron(std::vector<Parameter>& parameters, const Architecture& architecture);
void to_megatron(std::vector<Parameter>& parameters, const Architecture& architecture);

/// Brings the rows of a legacy model's QKV weights from the order of `version` into today's.
void modernize_qkv(std::vector<Parameter>& parameters, double version, int64_t heads);

}  // namespace reshard
