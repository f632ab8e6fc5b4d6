#include "state/training_tree.h"

#include <algorithm>

#include "base/text.h"
#include "containers/dcp/write.h"

namespace reshard {
namespace {

KeyPath below(KeyPath root, std::initializer_list<std::string> keys) {
  for (const std::string& key : keys) root.push_back({key});
  return root;
}

bool is_extra_state(const Leaf& leaf, const Checkpoint& checkpoint) {
  const KeyPath& root = checkpoint.origin.weights_key;
  return leaf.path.size() > root.size() &&
         std::equal(root.begin(), root.end(), leaf.path.begin()) &&
         ends_in_component(leaf.path[root.size()].text, "_extra_state");
}

void add_nested_groups(StateDict& leaves, const KeyPath& root, const Optimizer& optimizer) {
  auto arena = std::make_shared<Arena>();
  const Value groups = arena->list();
  for (const auto& [settings, members] : optimizer.groups) {
    const Value params = arena->list();
    for (const std::string& member : members) {
      arena->append(params, optimizer.has_names ? arena->string(member)
                                                : arena->integer(parse_count(member).value_or(0)));
    }
    arena->append(groups, arena->with(arena->retain(settings), "params", params));
  }
  if (leaves.empty())
    leaves.push_back(Leaf::of_value(below(root, {"state"}), {arena, arena->dict()}));
  leaves.push_back(Leaf::of_value(below(root, {"param_groups"}), {arena, groups}));
}

void add_flattened_groups(StateDict& leaves, const KeyPath& root, const Optimizer& optimizer) {
  for (const auto& [settings, members] : optimizer.groups) {
    for (const std::string& member : members) {
      for (const auto& [name, value] : settings.root.pairs()) {
        leaves.push_back(
            Leaf::of_value(below(root, {formatted("param_groups.{}.{}", member, name.text())}),
                           {settings.arena, value}));
      }
    }
  }
}

void add_item_per_setting(StateDict& items, const Leaf& groups) {
  const Document list = groups.value();
  for (size_t group = 0; group < list.root.items().size(); ++group) {
    for (const auto& [name, value] : list.root.at(group).pairs()) {
      KeyPath path = groups.path;
      path.push_back({std::to_string(group), Key::Kind::kListPosition});
      items.push_back(Leaf::of_value(below(path, {std::string(name.text())}), {list.arena, value}));
    }
  }
}

/// Lightning keeps a list of schedulers, which mostly has one.
void unwrap_lone_scheduler(StateDict& leaves) {
  for (Leaf& leaf : leaves) {
    if (leaf.path.back().text != "lr_schedulers" || leaf.tensor() != nullptr) continue;
    const Document list = leaf.value();
    if (list.root.is_sequence() && list.root.items().size() == 1)
      leaf = Leaf::of_value({{"lr_scheduler"}}, {list.arena, list.root.at(0)});
  }
}

}  // namespace

StateDict model_tree(const Checkpoint& checkpoint, const KeyPath& root) {
  StateDict leaves;
  for (const auto& [name, tensor] : checkpoint.weights())
    leaves.push_back({below(root, {name}), tensor});
  for (const Leaf& leaf : checkpoint.extras) {
    if (!is_extra_state(leaf, checkpoint)) continue;
    KeyPath path = root;
    std::ranges::copy(std::span(leaf.path).subspan(checkpoint.origin.weights_key.size()),
                      std::back_inserter(path));
    leaves.push_back({std::move(path), leaf.content});
  }
  return leaves;
}

StateDict optimizer_tree(const Checkpoint& checkpoint, const KeyPath& root, bool flattened) {
  StateDict leaves;
  const bool has_positions = !flattened && !checkpoint.optimizer.value().has_names;
  for (const Parameter& parameter : checkpoint.parameters) {
    const std::string& name = parameter.optimizer_name;
    for (const auto& [slot, tensor] : parameter.slots) {
      // torch adds to each step in place, so two may not share a storage.
      leaves.push_back(
          {flattened ? below(root, {slot_name(name, slot)}) : below(root, {"state", name, slot}),
           tensor.rank() == 0 ? tensor.untied() : tensor});
      if (has_positions) leaves.back().path[root.size() + 1].kind = Key::Kind::kInteger;
    }
  }
  (flattened ? add_flattened_groups : add_nested_groups)(leaves, root,
                                                         checkpoint.optimizer.value());
  return leaves;
}

StateDict resumable_optimizer_tree(const Checkpoint& checkpoint, const KeyPath& root,
                                   const FormatInfo& format) {
  const Optimizer& optimizer = checkpoint.optimizer.value();
  const bool is_same_format = checkpoint.origin.format == format;
  if (optimizer.as_saved.empty() || !(is_same_format || optimizer.was_saved_by_name)) {
    require_named_optimizer(checkpoint);
    return optimizer_tree(checkpoint, root, is_same_format && optimizer.is_flattened);
  }
  StateDict leaves = optimizer.as_saved;
  for (Leaf& leaf : leaves) leaf.path.insert(leaf.path.begin(), root.begin(), root.end());
  return leaves;
}

Message suggest_model_order(const Optimizer& optimizer, const Message& otherwise) {
  if (!optimizer.fits_model_order) return otherwise;
  return message("if the optimizer was given model.parameters(), pass {}; otherwise {}",
                 option::kOptimizerOrder("model"), otherwise);
}

void require_named_optimizer(const Checkpoint& checkpoint) {
  if (!checkpoint.optimizer || checkpoint.optimizer->has_names) return;
  throw ambiguous(
      "{}: the optimizer's state is kept by position, and the files do not tell which weight each "
      "is",
      checkpoint.origin.path)
      .with_hint(suggest_model_order(
          *checkpoint.optimizer,
          message("pass {}, or save it with get_optimizer_state_dict", option::kOptimizer(false))));
}

StateDict other_state(const Checkpoint& checkpoint) {
  StateDict leaves = checkpoint.extras;
  std::erase_if(leaves, [&](const Leaf& leaf) {
    return leaf.path.empty() || is_extra_state(leaf, checkpoint);
  });
  return leaves;
}

StateDict extract_scheduler(StateDict& leaves) {
  unwrap_lone_scheduler(leaves);
  const auto is_scheduler_key = [](const Key& key) {
    return is_one_of(key.text, {"scheduler", "lr_scheduler", "scheduler_state_dict"});
  };
  const auto first = std::ranges::find_if(
      leaves, [&](const Leaf& leaf) { return std::ranges::any_of(leaf.path, is_scheduler_key); });
  if (first == leaves.end()) return {};
  const KeyPath root(first->path.begin(), std::ranges::find_if(first->path, is_scheduler_key) + 1);
  StateDict scheduler;
  for (Leaf& leaf : std::exchange(leaves, {})) {
    const bool is_its = std::ranges::mismatch(root, leaf.path).in1 == root.end();
    if (is_its) leaf.path.erase(leaf.path.begin(), leaf.path.begin() + std::ssize(root));
    (is_its ? scheduler : leaves).push_back(std::move(leaf));
  }
  return scheduler;
}

StateDict as_dcp_items(const StateDict& leaves, const Checkpoint& checkpoint) {
  if (!checkpoint.origin.format.is_one_tree) return with_plain_containers_whole(leaves);
  if (!checkpoint.optimizer || !checkpoint.optimizer->has_item_per_setting) return leaves;
  StateDict items;
  for (const Leaf& leaf : leaves) {
    const bool is_all_groups = leaf.tensor() == nullptr && leaf.path.back().text == "param_groups";
    if (is_all_groups) {
      add_item_per_setting(items, leaf);
    } else {
      items.push_back(leaf);
    }
  }
  return items;
}

TreeKeys TreeKeys::of(const Checkpoint& checkpoint) {
  const Origin& origin = checkpoint.origin;
  if (!origin.format.is_one_tree) return {};
  return {origin.weights_key, origin.optimizer_key.value_or(TreeKeys().optimizer)};
}

}  // namespace reshard
