// What all ranks of a Megatron run share beside the tensors.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// The file that counts the samples that the job has consumed. If it can be read, it is kept in
/// Checkpoint::templates under its name.
inline constexpr const char* kTrainStateName = "train_state.pt";
/// A file beside the tensors that describes the model and the job as they were built. If the `args`
/// were made from it, it is kept in Checkpoint::templates under its name.
inline constexpr const char* kRunConfigName = "run_config.yaml";

/// A key of our own in rank files that have no `args`, so that they still show whether a rank is
/// lost. Megatron ignores it.
inline constexpr std::string_view kTensorRanksKey = "reshard_tensor_ranks";

/// The key in Checkpoint::extras under which the `_extra_state` items of torch_dist are kept.
inline constexpr const char* kModuleStates = "module_states";

/// The `checkpoint_version` from release 0.20 on, which keys the optimizer's buffers by strings.
inline constexpr double kTextKeysVersion = 3.1;

/// Whether these are the `args` of a run. Conversion scripts save none, or only a few.
inline bool describes_model(const Settings& args) { return args.has("num_attention_heads"); }

/// Whether the checkpoint's counters and degrees are those of a Megatron run. A writer gets another
/// framework's optimizer only after `join_job` has made it so.
inline bool continues_megatron_run(const Checkpoint& checkpoint) {
  return checkpoint.origin.format.framework == Framework::kMegatron || checkpoint.optimizer;
}

/// The saved `checkpoint_version`, or zero if there is none.
double checkpoint_version_of(const Checkpoint& checkpoint);

/// Takes `args`, the iteration, the scheduler and the like from a saved dict.
void add_common_state(Checkpoint& checkpoint, const Document& saved);

/// Makes that dict for a writer, and notes what had to be left out for the new ranks.
Document common_state(const Checkpoint& checkpoint, const WriteOptions& options, WritePlan& result);

/// The name of the folder to write: "iter_0000100", or "release" for weights that are not from a
/// Megatron run.
std::string iteration_folder(const Checkpoint& checkpoint);

/// Adds the model's config and tokenizer.
void add_model_files(const Checkpoint& checkpoint, WritePlan& result);
/// Makes a train_state.pt with the checkpoint's step and with the samples that its `args` count.
Output train_state_file(const Checkpoint& checkpoint, const Path& name);
/// Adds those files as Megatron has them. The tracker file comes last, as it marks the save done.
void finish_run_folder(const Checkpoint& checkpoint, WritePlan& result);

}  // namespace reshard
