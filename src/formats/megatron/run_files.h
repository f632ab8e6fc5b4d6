// The files that Megatron from release 0.20 on, Megatron-Bridge and NeMo 2 save beside the tensors.
//
// They hold what older releases keep in `args`, and the loader prefers them.
#pragma once

#include "core/checkpoint.h"
#include "state/assemble.h"

namespace reshard {

/// How many samples the job has consumed. A checkpoint has it as a template if it is sound.
inline constexpr const char* kTrainStateName = "train_state.pt";
/// The model and the job as they were built.
inline constexpr const char* kRunConfigName = "run_config.yaml";

/// Brings what these files say into the checkpoint's `args`, and makes those if it has none. Call
/// it once the common state is in.
void add_run_files(Checkpoint& checkpoint, const PartsToRead& wanted);

}  // namespace reshard
