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

/// All tensors below one key or, if it is not nested, only those that lie directly at one level.
struct Subtree {
  WeightsKey key;
  std::vector<const Leaf*> tensors;

  bool is_nested() const { return key.takes_subtrees; }
  bool is_named_model() const { return is_nested() && is_model_key(key.prefix.back().text); }
  std::string name_of(const Leaf& leaf) const { return dotted(leaf.path, key.prefix.size()); }
  std::string label() const { return key.prefix.empty() ? "." : dotted(key.prefix); }

  /// Whether the tensors look like a model's weights, and not like counters, losses or RNG state.
  bool looks_like_weights() const {
    if (is_nested() && is_bookkeeping_key(key.prefix.back().text)) return false;
    return is_named_model() || std::ranges::any_of(tensors, [&](const Leaf* leaf) {
             const std::string& name = leaf->path.back().text;
             const bool is_matrix =
                 leaf->tensor()->rank() > 1 && is_floating(leaf->tensor()->dtype());
             return ends_in_component(name, "weight") || ends_in_component(name, "bias") ||
                    (is_matrix && (is_nested() || contains(name, ".")));
           });
  }

  /// A shared name shows a second version of the weights, such as their moving average.
  bool shares_a_name_with(const Subtree& other) const {
    std::set<std::string> names;
    for (const Leaf* leaf : other.tensors) names.insert(other.name_of(*leaf));
    return std::ranges::any_of(tensors, [&](const Leaf* leaf) {
      return leaf->tensor()->numel() > 1 && names.contains(name_of(*leaf));
    });
  }
};

std::vector<Subtree> subtrees_of(const Subtree& parent) {
  const size_t depth = parent.key.prefix.size();
  std::vector<Subtree> subtrees{{{parent.key.prefix, /*takes_subtrees=*/false}, {}}};
  std::map<std::string_view, size_t> positions;
  for (const Leaf* leaf : parent.tensors) {
    size_t position = 0;
    if (leaf->path.size() > depth + 1) {
      position = positions.emplace(leaf->path[depth].text, subtrees.size()).first->second;
    }
    if (position == subtrees.size()) {
      subtrees.push_back(
          {{KeyPath(leaf->path.begin(), leaf->path.begin() + std::ssize(parent.key.prefix) + 1)},
           {}});
    }
    subtrees[position].tensors.push_back(leaf);
  }
  std::erase_if(subtrees, [](const Subtree& subtree) { return subtree.tensors.empty(); });
  return subtrees;
}

/// Lightning saves a module's arguments, which may be modules themselves.
bool holds_hyperparameters(const Subtree& subtree) {
  return subtree.is_nested() &&
         is_one_of(subtree.key.prefix.back().text,
                   {"hyper_parameters", "datamodule_hyper_parameters", "hparams"});
}

std::vector<Subtree> candidates_among(std::vector<Subtree> subtrees) {
  if (std::ranges::any_of(subtrees, &Subtree::is_named_model))
    std::erase_if(subtrees, holds_hyperparameters);
  const auto first = std::ranges::find_if(subtrees, &Subtree::looks_like_weights);
  if (first == subtrees.end()) return subtrees;
  std::vector<Subtree> candidates;
  std::ranges::copy_if(subtrees, std::back_inserter(candidates), [&](const Subtree& subtree) {
    return subtree.looks_like_weights() || subtree.shares_a_name_with(*first);
  });
  return candidates;
}

Subtree all_tensors(std::span<const Leaf> leaves) {
  Subtree root;
  for (const Leaf& leaf : leaves) {
    if (leaf.tensor() != nullptr) root.tensors.push_back(&leaf);
  }
  return root;
}

std::vector<Message> choices_of(const std::vector<Subtree>& subtrees) {
  std::vector<Message> lines;
  for (const Subtree& subtree : subtrees) {
    lines.push_back(message("{}  ({}, such as '{}')", option::kKey(subtree.label()),
                            counted(std::ssize(subtree.tensors), "tensor"),
                            subtree.name_of(*subtree.tensors.front())));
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
  Subtree chosen = all_tensors(leaves);
  if (chosen.tensors.empty()) return std::nullopt;
  for (bool is_model = false; chosen.is_nested(); is_model = chosen.is_named_model()) {
    const std::vector<Subtree> candidates = candidates_among(subtrees_of(chosen));
    // All below a key such as "model" is the model, unless only another such key has weights.
    if (is_model && (candidates.size() > 1 || !candidates[0].is_named_model())) break;
    if (candidates.size() > 1) {
      throw ambiguous("{}: more than one part of it could be the model:", where)
          .with_choices(choices_of(candidates))
          .with_hint(
              message("pass one of these, or {} for all of them, with their keys as prefixes",
                      option::kKey(chosen.label())));
    }
    chosen = candidates[0];
  }
  return chosen.key;
}

WeightsKey weights_at(std::span<const Leaf> leaves, std::string_view key, std::string_view where) {
  const Subtree root = all_tensors(leaves);
  for (const Leaf* leaf : root.tensors) {
    for (KeyPath prefix = leaf->path; !prefix.empty();) {
      prefix.pop_back();
      if (key_names(key, prefix)) return {prefix};
    }
  }
  throw usage_error("{}: it has no weights under the key '{}'. It has:", where, key)
      .with_choices(choices_of(subtrees_of(root)));
}

bool key_names(std::string_view key, const KeyPath& path) {
  if (path.empty()) return key == "." || key == "/";
  const std::string name = dotted(path);
  return std::ranges::equal(
      key, name, [](char given, char own) { return given == own || (given == '/' && own == '.'); });
}

}  // namespace reshard
