// Finds the part of a saved tree that is the model.
#pragma once

#include "core/state_dict.h"

namespace reshard {

/// Where the weights lie in a saved tree.
struct WeightsKey {
  KeyPath prefix;
  /// False if only the tensors directly under the prefix are weights, and not those in subtrees.
  bool takes_subtrees = true;

  bool covers(const KeyPath& path) const;
};

/// Finds the weights without the user's help. Unset if `leaves` have no tensor. If several parts
/// could be the model, it throws an error that lists them.
std::optional<WeightsKey> find_weights(std::span<const Leaf> leaves, std::string_view where);

/// The subtree that the user names, with dots or slashes between its keys; "." is the whole tree.
WeightsKey weights_at(std::span<const Leaf> leaves, std::string_view key, std::string_view where);

/// Whether `key`, as a user gives it, names `path`.
bool key_names(std::string_view key, const KeyPath& path);

}  // namespace reshard
