#include "state/weights_key.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"

namespace reshard {
namespace {

bool is_model_key(std::string_view key) {
  return is_one_of(lowercase(key), {"model", "state_dict", "module", "model_state_dict",
                                    "model_state", "net", "network", "weights", "params"});
}

bool is_bookkeeping_key(std::string_view key) {
  const std::string plain = lowercase(key);
  const auto has = [&](std::string_view word) { return contains(plain, word); };
  return std::ranges::any_of(std::array{"optim", "schedul", "scaler", "rng", "random", "loader",
                                        "sampler", "callbacks", "train_state"},
                             has);
}

/// The tensors under one key, or those that lie directly at a level.
struct Branch {
  WeightsKey key;
  std::vector<const Leaf*> tensors;

  bool is_subtree() const { return key.takes_subtrees; }
  bool is_named_model() const { return is_subtree() && is_model_key(key.prefix.back().text); }
  std::string name_of(const Leaf& leaf) const { return dotted(leaf.path, key.prefix.size()); }
  std::string label() const { return key.prefix.empty() ? "." : dotted(key.prefix); }

  /// As opposed to counters, losses and RNG state.
  bool looks_like_weights() const {
    if (is_subtree() && is_bookkeeping_key(key.prefix.back().text)) return false;
    return is_named_model() || std::ranges::any_of(tensors, [&](const Leaf* leaf) {
             const std::string& name = leaf->path.back().text;
             const bool is_matrix =
                 leaf->tensor()->rank() > 1 && is_floating(leaf->tensor()->dtype());
             return ends_in_component(name, "weight") || ends_in_component(name, "bias") ||
                    (is_matrix && (is_subtree() || contains(name, ".")));
           });
  }

  /// An average of the weights, say, has the names of the weights.
  bool shares_a_name_with(const Branch& other) const {
    std::set<std::string> names;
    for (const Leaf* leaf : other.tensors) names.insert(other.name_of(*leaf));
    return std::ranges::any_of(tensors, [&](const Leaf* leaf) {
      return leaf->tensor()->numel() > 1 && names.contains(name_of(*leaf));
    });
  }
};

std::vector<Branch> branches_of(const Branch& parent) {
  const size_t depth = parent.key.prefix.size();
  std::vector<Branch> branches{{{parent.key.prefix, /*takes_subtrees=*/false}, {}}};
  std::map<std::string_view, size_t> positions;
  for (const Leaf* leaf : parent.tensors) {
    size_t position = 0;
    if (leaf->path.size() > depth + 1) {
      position = positions.emplace(leaf->path[depth].text, branches.size()).first->second;
    }
    if (position == branches.size()) {
      branches.push_back(
          {{KeyPath(leaf->path.begin(), leaf->path.begin() + std::ssize(parent.key.prefix) + 1)},
           {}});
    }
    branches[position].tensors.push_back(leaf);
  }
  std::erase_if(branches, [](const Branch& branch) { return branch.tensors.empty(); });
  return branches;
}

/// Lightning saves a module's arguments, which may be modules themselves.
bool holds_hyperparameters(const Branch& branch) {
  return branch.is_subtree() &&
         is_one_of(branch.key.prefix.back().text,
                   {"hyper_parameters", "datamodule_hyper_parameters", "hparams"});
}

std::vector<Branch> contenders_among(std::vector<Branch> branches) {
  if (std::ranges::any_of(branches, &Branch::is_named_model))
    std::erase_if(branches, holds_hyperparameters);
  const auto first = std::ranges::find_if(branches, &Branch::looks_like_weights);
  if (first == branches.end()) return branches;
  std::vector<Branch> contenders;
  std::ranges::copy_if(branches, std::back_inserter(contenders), [&](const Branch& branch) {
    return branch.looks_like_weights() || branch.shares_a_name_with(*first);
  });
  return contenders;
}

Branch all_tensors(std::span<const Leaf> leaves) {
  Branch root;
  for (const Leaf& leaf : leaves) {
    if (leaf.tensor() != nullptr) root.tensors.push_back(&leaf);
  }
  return root;
}

std::vector<Message> choices_of(const std::vector<Branch>& branches) {
  std::vector<Message> lines;
  lines.reserve(branches.size());
  for (const Branch& branch : branches) {
    lines.push_back(message("{}  ({}, such as '{}')", option::kKey(branch.label()),
                            counted(std::ssize(branch.tensors), "tensor"),
                            branch.name_of(*branch.tensors.front())));
  }
  return lines;
}

}  // namespace

bool WeightsKey::covers(const KeyPath& path) const {
  if (path.size() <= prefix.size() || !std::equal(prefix.begin(), prefix.end(), path.begin())) {
    return false;
  }
  return takes_subtrees || path.size() == prefix.size() + 1;
}

std::optional<WeightsKey> find_weights(std::span<const Leaf> leaves, std::string_view where) {
  Branch chosen = all_tensors(leaves);
  if (chosen.tensors.empty()) return std::nullopt;
  for (bool is_model = false; chosen.is_subtree(); is_model = chosen.is_named_model()) {
    const std::vector<Branch> contenders = contenders_among(branches_of(chosen));
    // All below a key such as "model" is the model, unless only another such key has weights.
    if (is_model && (contenders.size() > 1 || !contenders[0].is_named_model())) break;
    if (contenders.size() > 1) {
      throw ambiguous("{}: more than one part of it could be the model:", where)
          .with_choices(choices_of(contenders))
          .with_hint(
              message("pass one of these, or {} for all of them, with their keys as prefixes",
                      option::kKey(chosen.label())));
    }
    chosen = contenders[0];
  }
  return chosen.key;
}

WeightsKey weights_at(std::span<const Leaf> leaves, std::string_view key, std::string_view where) {
  const Branch root = all_tensors(leaves);
  for (const Leaf* leaf : root.tensors) {
    for (KeyPath prefix = leaf->path; !prefix.empty();) {
      prefix.pop_back();
      if (key_names(key, prefix)) return {prefix};
    }
  }
  throw usage_error("{}: it has no weights under the key '{}'. It has:", where, key)
      .with_choices(choices_of(branches_of(root)));
}

bool key_names(std::string_view key, const KeyPath& path) {
  if (path.empty()) return key == "." || key == "/";
  const std::string name = dotted(path);
  return std::ranges::equal(
      key, name, [](char given, char own) { return given == own || (given == '/' && own == '.'); });
}

}  // namespace reshard
