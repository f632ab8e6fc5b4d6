// The files that Megatron from release 0.20 on, Megatron-Bridge and NeMo 2 save beside the tensors.
//
// They hold what older releases keep in `args`, and the loader prefers them.
#pragma once

#include "state/assemble.h"

namespace reshard {

/// This file counts the samples that the job has consumed. If it can be read, it is kept in
/// Checkpoint::templates under its name.
inline constexpr const char* kTrainStateName = "train_state.pt";
/// This file describes the model and the job as they were built.
inline constexpr const char* kRunConfigName = "run_config.yaml";

/// Copies what these files say into the checkpoint's `args`, which it creates if there are none.
/// Call it after `add_common_state`.
void add_run_files(Checkpoint& checkpoint, const PartsToRead& parts);

}  // namespace reshard
