// The files that Megatron from release 0.20 on, Megatron-Bridge and NeMo 2 save beside the tensors.
// They hold what older releases keep in `args`, and the loader prefers them.
#include "containers/torch/file.h"
#include "containers/yaml.h"
#include "engine/read/gather.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/read/read.h"
#include "models/megatron/args.h"
#include "models/megatron/run_config.h"

namespace reshard {
namespace {

void add_run_config(Checkpoint& checkpoint, const Location& path) {
  const Settings config(read_yaml(path), path.string());
  if (!config.document().root.is_mapping()) throw damaged("{}: it is not a YAML mapping", path);
  if (const auto args = reading(path, [&] { return args_from_run_config(config); }))
    checkpoint.set_extra("args", *args);
  if (path.filename() == kRunConfigName) checkpoint.templates[kRunConfigName] = config.document();
}

int64_t read_count(TorchFile& file, std::string_view key) {
  const std::vector<double> numbers = read_numbers(file.tensor(file.root().at(key), key));
  constexpr auto kLargestCount = static_cast<double>(int64_t{1} << 53);
  const bool is_count = numbers.size() == 1 && numbers[0] >= 0 && numbers[0] <= kLargestCount;
  if (!is_count) throw Malformed("{} is no count", key);
  return static_cast<int64_t>(numbers[0]);
}

void add_train_state(Checkpoint& checkpoint, TorchFile file) {
  const int64_t step = read_count(file, "step");
  if (checkpoint.step.value_or(step) != step) {
    throw damaged("{}: it is of step {}, but the tensors beside it are of step {}", file.name(),
                  step, *checkpoint.step)
        .with_cause(Cause::kMixedSaves);
  }
  checkpoint.step = step;
  checkpoint.templates[kTrainStateName] = file.keep(file.root());
  const Settings args = args_of(checkpoint);
  if (!describes_model(args)) return;
  ArgsEditor editor(args.document());
  for (const char* key :
       {"consumed_train_samples", "skipped_train_samples", "consumed_valid_samples"})
    if (file.root().find(key)) editor.set_count(key, read_count(file, key));
  checkpoint.set_extra("args", editor.finish());
}

/// Records that the model did get --rope-scaling-factor, as it does from release 0.20 on.
void confirm_rope_scaling(Checkpoint& checkpoint) {
  const Settings args = args_of(checkpoint);
  if (!args.is_set("use_rope_scaling") || checkpoint_version_of(checkpoint) < kTextKeysVersion ||
      args.has(kRopeFactorRanKey))
    return;
  ArgsEditor editor(args.document());
  editor.set_flag(kRopeFactorRanKey, true);
  checkpoint.set_extra("args", editor.finish());
}

}  // namespace

void add_run_files(Checkpoint& checkpoint, const PartsToRead& parts) {
  const Location folder = checkpoint.origin.path;
  // NeMo 2 has the tensors in weights/, and their description in context/ beside that.
  const Location config = own_name(folder) == "weights"
                              ? parent_of(folder) / "context" / "model.yaml"
                              : folder / kRunConfigName;
  if (!describes_model(args_of(checkpoint)) && is_file(config)) add_run_config(checkpoint, config);
  try {
    const Location path = folder / kTrainStateName;
    if (is_present(path)) reading(path, [&] { add_train_state(checkpoint, TorchFile(path)); });
  } catch (const Error& error) {
    // The weights can be used without this file.
    if (parts.optimizer == PartsToRead::Need::kYes || error.kind() == ErrorKind::kSystem) throw;
    checkpoint.notes.add(note_of(error, "left out the count of samples: "));
  }
  confirm_rope_scaling(checkpoint);
}

}  // namespace reshard
