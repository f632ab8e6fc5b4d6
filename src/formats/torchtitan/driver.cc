#include "formats/torchtitan/driver.h"

#include "containers/dcp/write.h"
#include "containers/json.h"
#include "state/training_tree.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

Checkpoint adapt_to_torchtitan(Checkpoint source, const WriteOptions& options) {
  translate_for_titan(source, options.translation());
  if (options.like) fill_side_files(source, *options.like);
  return source;
}

/// The config and the tokenizer lie beside the tensors, where torchtitan's `hf_assets_path` can
/// point to them.
WritePlan write_torchtitan(const Checkpoint& checkpoint, const WriteOptions& options) {
  const StateDict leaves = state_dict_of(checkpoint.weights());
  WritePlan result{.tensors = count_tensors(leaves)};
  result.notes.list("left out", top_keys(other_state(checkpoint)));
  if (checkpoint.config) {
    result.plan.outputs.push_back(
        Output::of_text("config.json", to_json(checkpoint.config->root, JsonStyle::kIndented)));
  }
  WriteOptions of_model = options;
  of_model.with_training_state = false;
  carry_side_files(checkpoint, of_model, result);
  append(result.plan.outputs, plan_dcp(leaves, options.dp, ""));
  return result;
}

}  // namespace

FormatDriver torchtitan_driver() {
  return {nullptr,
          {{.format = kTorchtitanFormat,
            .id = Format::kTorchtitan,
            .holds = Target::Holds::kWeights,
            .options = {option::kDp, option::kVocabSize, option::kLike},
            .adapt = adapt_to_torchtitan,
            .write = write_torchtitan}}};
}

}  // namespace reshard
