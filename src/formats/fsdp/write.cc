#include "containers/dcp/write.h"

#include <algorithm>

#include "containers/torch/save.h"
#include "formats/fsdp/adapter_names.h"
#include "formats/fsdp/bitsandbytes.h"
#include "formats/fsdp/driver.h"
#include "formats/fsdp/saves.h"
#include "state/adapter.h"
#include "state/scheduler.h"
#include "state/training_tree.h"

namespace reshard {
namespace {

Output torch_file(std::string name, std::span<const Leaf> leaves, size_t skipped_keys) {
  TorchSaver saver;
  return Output::of(std::move(name), saver.lay_out(saver.tree_of(leaves, skipped_keys)));
}

/// Other formats keep the scheduler in their tree. accelerate and the Trainer each look for a file.
void carry_other_state(const Checkpoint& checkpoint, const WriteOptions& options,
                       WritePlan& result) {
  StateDict others = other_state(checkpoint);
  if (options.with_training_state && !checkpoint.side_file("scheduler.bin") &&
      !checkpoint.side_file("scheduler.pt")) {
    const StateDict scheduler = extract_scheduler(others);
    if (!scheduler.empty()) {
      result.plan.outputs.push_back(
          torch_file("scheduler.bin", counted_for_each_rank(scheduler, options.dp), 0));
      result.plan.outputs.push_back(torch_file("scheduler.pt", scheduler, 0));
    }
  }
  result.notes.list("left out, as this format has no place for them", top_keys(others));
}

/// The files for a tree with one top-level key. Their names start with `stem`.
std::vector<Output> files_for(const StateDict& leaves, std::string_view stem, int64_t index,
                              const FormatInfo& format, int64_t ranks) {
  // Some ranks of FSDP1 ask for the groups as one item, and every rank can load them in that form.
  if (format == kFsdpFormat)
    return plan_dcp(with_plain_containers_whole(leaves), ranks, formatted("{}_{}/", stem, index));
  const std::string suffix = index == 0 ? ".bin" : formatted("_{}.bin", index);
  return {torch_file(std::string(stem) + suffix, leaves, /*skipped_keys=*/1)};
}

}  // namespace

WritePlan write_fsdp(const FormatInfo& format, Checkpoint checkpoint, const WriteOptions& options) {
  if (checkpoint.origin.format != format) require_shardable_state(checkpoint);
  WritePlan result;
  if (is_adapter(checkpoint.weights())) name_adapter(checkpoint, options, format, result.notes);
  carry_side_files(checkpoint, options, result);
  carry_other_state(checkpoint, options, result);
  const auto add = [&](const StateDict& leaves, std::string_view stem) {
    append(result.plan.outputs,
           files_for(leaves, stem, checkpoint.origin.model_index, format, options.dp));
    result.tensors += count_tensors(leaves);
  };
  const TreeKeys keys;
  if (checkpoint.optimizer)
    add(resumable_optimizer_tree(checkpoint, keys.optimizer, format), "optimizer");
  add(model_tree(checkpoint, keys.weights), "pytorch_model_fsdp");
  return result;
}

}  // namespace reshard
