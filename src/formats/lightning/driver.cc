#include "formats/lightning/driver.h"

#include <algorithm>

#include "base/text.h"
#include "containers/torch/file.h"
#include "containers/torch/save.h"
#include "state/scheduler.h"
#include "state/training_step.h"
#include "state/training_tree.h"
#include "transforms/for_target.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

constexpr std::string_view kVersionKey = "pytorch-lightning_version";
/// Lightning migrates a file from the release that it names. Since this one, nothing that another
/// framework's run could have has changed.
constexpr std::string_view kOldestUnchangedRelease = "2.0.0";

bool has_key(const StateDict& leaves, std::string_view key) {
  return std::ranges::any_of(leaves, [&](const Leaf& leaf) { return leaf.path[0].text == key; });
}

/// A sharded save has all but the weights and the optimizers in meta.pt.
Checkpoint adapt_to_lightning(Checkpoint source, const WriteOptions& options) {
  if (const std::optional<Location> meta = source.side_file("meta.pt")) {
    append(source.extras, TorchFile(*meta).entries_except([](std::string_view) { return false; }));
    std::erase(source.side_files, *meta);
  }
  if (source.optimizer && source.optimizer->is_flattened)
    refuse_optimizer(source,
                     "its groups are not recorded in their order, and Lightning loads by that");
  const Translation translation = options.translation();
  return adapt_to_pytorch(std::move(source), kLightningFormat, translation.like, translation);
}

/// What Lightning needs in order to load a run of another framework.
void describe_foreign_run(const Checkpoint& source, StateDict& tree, Notes& notes) {
  const auto arena = std::make_shared<Arena>();
  const auto add = [&](std::string_view key, Value value) {
    if (!has_key(tree, key)) tree.push_back(Leaf::of_value({{std::string(key)}}, {arena, value}));
  };
  add(kVersionKey, arena->string(kOldestUnchangedRelease));
  notes.add("Lightning did not save this run, so there are no hyperparameters and no epoch");
  if (!source.optimizer) return;
  add("global_step", arena->integer(training_step(source).value_or(0)));
  extract_scheduler(tree);
  for (Leaf& leaf : saved_scheduler(source)) {
    leaf.path.insert(leaf.path.begin(), {{"lr_schedulers"}, {"0", Key::Kind::kListPosition}});
    tree.push_back(std::move(leaf));
  }
  add("lr_schedulers", arena->list());
}

WritePlan write_lightning(const Checkpoint& source, const WriteOptions& options) {
  WritePlan result;
  StateDict tree = other_state(source);
  if (!has_key(tree, kVersionKey)) describe_foreign_run(source, tree, result.notes);
  if (!options.with_training_state) {
    std::erase_if(tree, [](const Leaf& leaf) {
      return is_one_of(leaf.path[0].text, {"lr_scheduler", "lr_schedulers", "optimizer_states"});
    });
  }
  append(tree, model_tree(source, {{"state_dict"}}));
  if (source.optimizer) {
    // State keeps its parameters' names. Each of Lightning's strategies loads that, whereas they
    // disagree on what a position means.
    const KeyPath root{{"optimizer_states"}, {"0", Key::Kind::kListPosition}};
    append(tree, optimizer_tree(source, root));
  }
  result.tensors = count_tensors(tree);
  result.notes.list("left out the files beside it", names_left_behind(source, {}));
  TorchSaver saver;
  result.plan.outputs.push_back(Output::of("last.ckpt", saver.lay_out(saver.tree_of(tree))));
  return result;
}

}  // namespace

FormatDriver lightning_driver() {
  return {.targets = {{.format = kLightningFormat,
                       .id = Format::kLightning,
                       .options = {option::kVocabSize, option::kLike},
                       .like_optimizer = PartsToRead::Need::kIfClear,
                       .is_one_file = true,
                       .adapt = adapt_to_lightning,
                       .write = write_lightning}}};
}

}  // namespace reshard
