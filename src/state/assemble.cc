#include "state/assemble.h"

#include <algorithm>

#include "base/text.h"
#include "state/names.h"
#include "state/optimizer_tree.h"
#include "state/weights_key.h"

namespace reshard {
namespace {

using Need = PartsToRead::Need;

struct OptimizerTree {
  KeyPath root;
  StateDict leaves;
};

void attach(Checkpoint& checkpoint, OptimizerTree tree, const PartsToRead& parts,
            std::string_view where) {
  if (parts.optimizer != Need::kYes) drop_groups_if_named(tree.leaves, tree.root.size());
  checkpoint.origin.optimizer_key = tree.root;
  SavedOptimizer saved =
      reading(where, [&] { return parse_optimizer(tree.leaves, tree.root.size()); });
  if (parts.optimizer == Need::kYes && !saved.states.empty()) {
    for (Leaf& leaf : tree.leaves)
      leaf.path.erase(leaf.path.begin(), leaf.path.begin() + std::ssize(tree.root));
    saved.optimizer.as_saved = std::move(tree.leaves);
  }
  attach_optimizer(checkpoint, std::move(saved), parts.order);
}

void add_step_counters(Checkpoint& checkpoint, const OptimizerTree& tree) {
  std::vector<Tensor>& counters = checkpoint.step_counters.emplace_back();
  for (const Leaf& leaf : tree.leaves) {
    if (leaf.tensor() != nullptr && ends_in_component(leaf.path.back().text, "step"))
      counters.push_back(*leaf.tensor());
  }
}

std::optional<WeightsKey> choose_weights(const StateDict& leaves, const PartsToRead& parts,
                                         std::string_view key, std::string_view where) {
  if (!key.empty()) return weights_at(leaves, key, where);
  try {
    return find_weights(leaves, where);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kAmbiguous || parts.weights == Need::kYes) throw;
    return std::nullopt;
  }
}

Tensor weight_in(const Leaf& leaf, std::string_view where) {
  const Tensor& tensor = *leaf.tensor();
  if (!is_flat_buffer(leaf.path.back().text) || tensor.problem() != nullptr) return tensor;
  return Tensor::unreadable(
      tensor.dtype(), tensor.shape(),
      unsupported("{}: '{}' is a flat buffer of FSDP, and nothing says which parameters are in it",
                  where, dotted(leaf.path))
          .with_hint("load it with the job that saved it, and save a SHARDED or FULL state dict"));
}

void take_optimizer(Checkpoint& checkpoint, const std::vector<OptimizerTree>& trees,
                    const PartsToRead& parts, std::string_view where) {
  if (trees.size() == 1 && parts.optimizer != Need::kNo) {
    attach(checkpoint, trees[0], parts, where);
    return;
  }
  std::vector<std::string> keys;
  std::vector<Message> choices;
  for (const OptimizerTree& tree : trees) {
    keys.push_back(tree.root.empty() ? "." : dotted(tree.root));
    choices.emplace_back(option::kKey(keys.back()));
  }
  if (trees.size() > 1 && parts.optimizer == Need::kYes) {
    throw ambiguous("{}: it has more than one optimizer:", where)
        .with_choices(std::move(choices))
        .with_hint(parts.weights == Need::kYes
                       ? message("pass {}; `merge` with {} takes one of these",
                                 option::kOptimizer(false), option::kPart("optimizer"))
                       : "pass one of these");
  }
  checkpoint.notes.list("left out the optimizer state under", std::move(keys));
}

}  // namespace

void add_model_tree(Checkpoint& checkpoint, StateDict leaves, const PartsToRead& parts,
                    std::string_view where) {
  if (leaves.size() == 1 && leaves[0].path.empty() && leaves[0].tensor() != nullptr) {
    leaves[0].path = {{"tensor"}};
    checkpoint.notes.add("it holds one bare tensor, which gets the name 'tensor'");
  }
  std::vector<OptimizerTree> optimizers;
  for (const KeyPath& root : find_optimizers(leaves)) {
    optimizers.push_back({root, extract_optimizer(leaves, root)});
    add_step_counters(checkpoint, optimizers.back());
  }
  std::string_view weights_key = parts.key;
  const auto is_chosen = [&](const OptimizerTree& tree) { return key_names(parts.key, tree.root); };
  if (parts.weights != Need::kYes && std::ranges::any_of(optimizers, is_chosen)) {
    std::erase_if(optimizers, std::not_fn(is_chosen));
    weights_key = "";
  }

  const std::optional<WeightsKey> key = choose_weights(leaves, parts, weights_key, where);
  for (Leaf& leaf : leaves) {
    if (key && leaf.tensor() != nullptr && key->covers(leaf.path)) {
      checkpoint.parameters.push_back(
          {.name = dotted(leaf.path, key->prefix.size()), .weight = weight_in(leaf, where)});
    } else {
      checkpoint.extras.push_back(std::move(leaf));
    }
  }
  if (key) checkpoint.origin.weights_key = key->prefix;
  if (key && !key->prefix.empty() && !(checkpoint.extras.empty() && optimizers.empty())) {
    checkpoint.notes.add(formatted("took the weights under '{}'", dotted(key->prefix)));
  }
  take_optimizer(checkpoint, optimizers, parts, where);
}

void add_optimizer_tree(Checkpoint& checkpoint, StateDict leaves, const PartsToRead& parts,
                        std::string_view where) {
  const std::vector<KeyPath> roots = find_optimizers(leaves);
  if (roots.size() > 1) {
    throw ambiguous("{}: it has more than one optimizer", where)
        .with_hint(
            message("pass {} to convert; `merge` with {} and {} takes one from a copy of this file",
                    option::kOptimizer(false), option::kPart("optimizer"), option::kKey));
  }
  const KeyPath root = roots.empty() ? KeyPath() : roots[0];
  const OptimizerTree tree{root, extract_optimizer(leaves, root)};
  if (tree.leaves.empty() && parts.optimizer == Need::kYes) {
    throw unsupported("{}: it is not the state dict of a torch.optim optimizer", where)
        .with_cause(Cause::kUnreadableOptimizer);
  }
  if (tree.leaves.empty()) {
    checkpoint.notes.add(formatted("left out {}: not a torch.optim state dict", where));
    return;
  }
  add_step_counters(checkpoint, tree);
  attach(checkpoint, tree, parts, where);
  append(checkpoint.extras, std::move(leaves));
}

bool should_read_masters_at(Checkpoint& checkpoint, const PartsToRead& parts,
                            const Location& path) {
  return parts.master || should_read_optimizer_at(checkpoint, parts, path);
}

bool should_read_optimizer_at(Checkpoint& checkpoint, const PartsToRead& parts,
                              const Location& path) {
  if (parts.optimizer != Need::kNo && !checkpoint.optimizer) return true;
  checkpoint.notes.add("left out the optimizer state in " + path.filename());
  return false;
}

}  // namespace reshard
