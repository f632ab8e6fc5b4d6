// Removes the traces of its layout from a checkpoint, so that it can be compared with any other.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Whether the optimizer has neither state nor settings. ZeRO-3 gives such an optimizer, since it
/// keeps its weights in optimizer files even for a run that has none.
bool has_blank_optimizer(const Checkpoint& checkpoint);
/// False for an old Megatron model whose files do not tell the order of its QKV rows.
bool has_known_qkv_order(const Checkpoint& checkpoint);
/// Puts an old Megatron model's QKV rows in today's order. Requires `has_known_qkv_order`.
void to_common_qkv_order(Checkpoint& checkpoint);

/// Gives Megatron's layers the names of its local implementation. Drops a "module." prefix that all
/// names have, and the name of peft's default adapter.
void to_common_names(Checkpoint& checkpoint);
/// Does the first of that also for the blocks that digests take under their saved names.
void spell_all_blocks_as_local(Checkpoint& checkpoint);

/// The number of tokens, if Megatron recorded it.
std::optional<int64_t> recorded_vocabulary(const Checkpoint& checkpoint);

/// The parameters that have a row for each token, and perhaps rows of padding.
std::vector<Parameter*> padded_parameters(Checkpoint& checkpoint);

/// Cuts the rows beyond `tokens` off each of the `padded_parameters`.
void trim_vocabulary(Checkpoint& checkpoint, int64_t tokens);

std::vector<NamedTensor> tensors_of(const Checkpoint& checkpoint, Part part);

inline constexpr std::array kAllParts{Part::kModel, Part::kMaster, Part::kOptimizer};

}  // namespace reshard
