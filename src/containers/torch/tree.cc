#include "containers/torch/tree.h"

#include <algorithm>
#include <unordered_map>

#include "containers/torch/rebuild.h"

namespace reshard {
namespace {

using Kind = Value::Kind;

constexpr size_t kDeepestNesting = 64;

/// The limit for the paths to all leaves of a tree together.
constexpr int64_t kMostPathBytes = int64_t{256} << 20;

struct Child {
  /// The child's key in a dict or an object. Unset in a list.
  std::optional<Value> name;
  size_t position = 0;
  Value value;

  Key key() const {
    if (!name) return {std::to_string(position), Key::Kind::kListPosition};
    if (name->is(Kind::kString)) return {std::string(name->text())};
    if (name->is(Kind::kInteger)) return {std::to_string(name->integer()), Key::Kind::kInteger};
    return {formatted("<key {}>", position)};
  }
};

std::vector<Child> children_in(std::span<const Pair> pairs) {
  std::vector<Child> children;
  children.reserve(pairs.size());
  for (const Pair& pair : pairs) children.push_back({pair.key, children.size(), pair.value});
  return children;
}

bool is_module(Value value) {
  return value.is(Kind::kObject) && !value.is_mapping() && value.get("_parameters").is_mapping() &&
         value.get("_modules").is_mapping();
}

std::vector<Child> children_of_module(Value module) {
  // Protocol 2 spells a set as a call with a list.
  Value unsaved = module.get("_non_persistent_buffers_set");
  if (unsaved.is(Kind::kObject)) unsaved = unsaved.object().arguments.at(0);
  std::vector<Child> children;
  for (const std::string_view table : {"_parameters", "_buffers", "_modules"}) {
    for (const Child& child : children_in(module.get(table).fields())) {
      const auto is_child = [&](Value name) { return name.is_string(child.key().text); };
      if (!unsaved.is_none() && std::ranges::any_of(unsaved.items(), is_child)) continue;
      if (is_tensor_call(child.value) || is_module(child.value)) children.push_back(child);
    }
  }
  return children;
}

/// Whether an object holds a module or a state dict. Others stay whole, to be written back.
bool wraps_a_model(Value object) {
  return std::ranges::any_of(object.fields(), [](const Pair& field) {
    const auto is_tensor = [](const Pair& entry) { return is_tensor_call(entry.value); };
    return is_module(field.value) ||
           (field.value.is_mapping() && std::ranges::any_of(field.value.pairs(), is_tensor));
  });
}

std::vector<Child> children_of(Value value, bool is_root) {
  if (is_tensor_call(value)) return {};
  if (is_module(value)) return children_of_module(value);
  if (value.is_mapping() || (value.is(Kind::kObject) && (is_root || wraps_a_model(value)))) {
    return children_in(value.fields());
  }
  std::vector<Child> children;
  if (value.is_sequence()) {
    for (const Value item : value.items()) {
      children.push_back({std::nullopt, children.size(), item});
    }
  }
  return children;
}

class Flattener {
 public:
  std::vector<TreeLeaf> run(Value root) && {
    holds_tensors(root, 0);
    descend(root, /*in_module=*/false);
    return std::move(leaves_);
  }

 private:
  bool holds_tensors(Value value, size_t depth) {
    if (is_tensor_call(value)) return true;
    const bool can_hold = value.is_sequence() || value.is(Kind::kDict) || value.is(Kind::kObject);
    if (!can_hold || depth > kDeepestNesting) return false;
    // An entry that is still being worked out reads as false, which ends cycles.
    if (const auto [known, is_new] = holds_.emplace(value.identity(), false); !is_new) {
      return known->second;
    }
    bool holds = false;
    for (const Child& child : children_of(value, depth == 0)) {
      allowance_ += kLeavesPerEntry;
      holds = holds_tensors(child.value, depth + 1) || holds;
    }
    return holds_[value.identity()] = holds;
  }

  /// A module's entries have dotted names, where a nested dict has a key for each level.
  void descend(Value value, bool in_module) {
    for (const Key& key : path_) path_bytes_ += std::ssize(key.text) + int64_t{sizeof(Key)};
    if (--allowance_ < 0 || path_bytes_ > kMostPathBytes)
      throw Malformed("its containers repeat each other beyond any real use");
    const bool is_cycle = std::ranges::find(ancestors_, value.identity()) != ancestors_.end();
    const bool is_open = ancestors_.empty() ? value.is_mapping() || holds_tensors(value, 0)
                                            : holds_tensors(value, ancestors_.size());
    if (is_tensor_call(value) || !is_open || is_cycle || ancestors_.size() > kDeepestNesting) {
      if (!in_module || is_tensor_call(value)) leaves_.push_back({path_, value});
      return;
    }
    const KeyPath own_path = path_;
    const std::vector<Child> children = children_of(value, ancestors_.empty());
    allowance_ += ancestors_.empty() ? std::ssize(children) : 0;
    ancestors_.push_back(value.identity());
    for (const Child& child : children) {
      path_ = own_path;
      if (in_module) {
        path_.back().text += "." + child.key().text;
      } else {
        path_.push_back(child.key());
      }
      descend(child.value, is_module(value));
    }
    ancestors_.pop_back();
  }

  /// A shared container is visited once for each way to it, which nesting can make exponential.
  static constexpr int64_t kLeavesPerEntry = 64;

  std::unordered_map<const void*, bool> holds_;
  int64_t allowance_ = 4096;
  int64_t path_bytes_ = 0;
  std::vector<const void*> ancestors_;
  KeyPath path_;
  std::vector<TreeLeaf> leaves_;
};

}  // namespace

std::vector<TreeLeaf> flatten_tree(Value root) { return Flattener().run(root); }

}  // namespace reshard
