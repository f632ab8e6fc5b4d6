#include "formats/dcp/driver.h"

#include <algorithm>

#include "containers/dcp/read.h"
#include "containers/dcp/write.h"
#include "state/training_tree.h"
#include "transforms/for_target.h"

namespace reshard {
namespace {

std::vector<Candidate> detect_dcp(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = kDcpFormat,
                      .detail = "PyTorch distributed checkpoint",
                      .priority = Candidate::Priority::kTraining,
                      .takes_key = true};
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members), is_dcp_file);
  if (candidate.members.empty()) return {};
  candidate.read = [path = folder.path](const ReadOptions& options) {
    DcpContents contents = read_dcp(path);
    require_megatron_metadata(path, contents.leaves);
    Checkpoint checkpoint{.origin = std::move(contents.origin), .notes = std::move(contents.notes)};
    add_model_tree(checkpoint, std::move(contents.leaves), options.parts, path.string());
    return checkpoint;
  };
  return {candidate};
}

Checkpoint adapt_to_dcp(Checkpoint source, const WriteOptions& options) {
  const Translation translation = options.translation();
  return adapt_to_pytorch(std::move(source), kDcpFormat, translation.like, translation);
}

WritePlan write_dcp(const Checkpoint& checkpoint, const WriteOptions& options) {
  const TreeKeys keys = TreeKeys::of(checkpoint);
  StateDict leaves = model_tree(checkpoint, keys.weights);
  if (checkpoint.optimizer) {
    append(leaves, resumable_optimizer_tree(checkpoint, keys.optimizer, kDcpFormat));
  }
  WritePlan result;
  StateDict others = other_state(checkpoint);
  result.notes.list(options.with_training_state
                        ? "carried unchanged, with whatever they hold for each of the old ranks"
                        : "left out as asked",
                    top_keys(others));
  if (options.with_training_state) append(leaves, std::move(others));

  carry_side_files(checkpoint, options, result);
  append(result.plan.outputs, plan_dcp(as_dcp_items(leaves, checkpoint), options.dp, ""));
  result.tensors = count_tensors(leaves);
  return result;
}

}  // namespace

FormatDriver dcp_driver() {
  return {detect_dcp,
          {{.format = kDcpFormat,
            .id = Format::kDcp,
            .options = {option::kDp, option::kVocabSize, option::kLike},
            .like_optimizer = PartsToRead::Need::kIfClear,
            .adapt = adapt_to_dcp,
            .write = write_dcp}}};
}

}  // namespace reshard
