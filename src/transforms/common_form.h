// A checkpoint without the traces of its layout, so that it can be compared with any other.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// ZeRO-3 keeps its weights in an optimizer's files even if it has no optimizer. That then reads as
/// one without state or settings.
bool has_blank_optimizer(const Checkpoint& checkpoint);
/// False for an old Megatron model whose files do not tell the order of its QKV rows.
bool has_known_qkv_order(const Checkpoint& checkpoint);
/// Requires that it is known.
void to_common_qkv_order(Checkpoint& checkpoint);

/// Gives Megatron's layers their local spelling. Drops a "module." that all names have, and the
/// name of peft's default adapter.
void to_common_names(Checkpoint& checkpoint);

/// The number of tokens, if Megatron recorded it.
std::optional<int64_t> recorded_vocabulary(const Checkpoint& checkpoint);

/// The parameters that have a row for each token, and perhaps rows of padding.
std::vector<Parameter*> padded_parameters(Checkpoint& checkpoint);

void trim_vocabulary(Checkpoint& checkpoint, int64_t tokens);

std::vector<NamedTensor> tensors_of(const Checkpoint& checkpoint, Part part);

inline constexpr std::array kAllParts{Part::kModel, Part::kMaster, Part::kOptimizer};

}  // namespace reshard
