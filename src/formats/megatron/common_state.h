// What all ranks of a Megatron run share beside the tensors.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// A key of our own in rank files that have no `args`, so that they still show whether a rank is
/// lost. Megatron ignores it.
inline constexpr std::string_view kTensorRanksKey = "reshard_tensor_ranks";

/// Where a checkpoint's extras keep the `_extra_state` items of torch_dist, under their keys.
inline constexpr const char* kModuleStates = "module_states";

/// The `checkpoint_version` of release 0.20 and later, whose buffers have texts for keys.
inline constexpr double kTextKeysVersion = 3.1;
/// Zero if it has none.
double checkpoint_version_of(const Checkpoint& checkpoint);
/// Takes `args`, the iteration, the scheduler and the like from a saved dict.
void add_common_state(Checkpoint& checkpoint, const Document& saved);

/// The same as a dict to save, with notes on what does not fit another set of ranks.
Document common_state(const Checkpoint& checkpoint, const WriteOptions& options, WritePlan& result);

/// "iter_0000100", or "release" for weights that are not from a Megatron run.
std::string iteration_folder(const Checkpoint& checkpoint);

/// Adds the model's config and tokenizer, and then the tracker file, which makes the rest count.
void finish_run_folder(const Checkpoint& checkpoint, WritePlan& result);

}  // namespace reshard
