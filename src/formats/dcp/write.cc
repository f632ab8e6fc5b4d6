#include "formats/dcp/write.h"

#include <algorithm>

#include "base/text.h"
#include "containers/dcp/write.h"
#include "formats/side_files.h"
#include "state/training_tree.h"

namespace reshard {

WritePlan write_dcp(const Checkpoint& checkpoint, const WriteOptions& options) {
  const TreeKeys keys = TreeKeys::of(checkpoint);
  StateDict leaves = model_tree(checkpoint, keys.weights);
  if (checkpoint.optimizer) {
    std::ranges::move(resumable_optimizer_tree(checkpoint, keys.optimizer, "dcp"),
                      std::back_inserter(leaves));
  }
  WritePlan result;
  StateDict others = other_state(checkpoint);
  if (const std::vector<std::string> names = top_keys(others); !names.empty()) {
    result.notes.emplace_back(
        options.with_training_state
            ? "carried unchanged, with whatever they hold for each of the old ranks"
            : "left out as asked",
        names);
  }
  if (options.with_training_state) std::ranges::move(others, std::back_inserter(leaves));

  carry_side_files(checkpoint, options, result);
  std::ranges::move(plan_dcp(as_dcp_items(leaves, checkpoint), options.dp, ""),
                    std::back_inserter(result.plan.outputs));
  result.tensors = count_tensors(leaves);
  return result;
}

}  // namespace reshard
