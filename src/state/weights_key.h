// Finds the part of a saved tree that is the model.
#pragma once

#include <optional>
#include <span>

#include "core/state_dict.h"

namespace reshard {

struct WeightsKey {
  KeyPath prefix;
  /// False where the weights lie directly under the prefix, beside subtrees of other things.
  bool takes_subtrees = true;

  bool covers(const KeyPath& path) const;
};

/// Unset if `leaves` have no tensor. If several parts could be the model, the error lists them.
std::optional<WeightsKey> find_weights(std::span<const Leaf> leaves, std::string_view where);

/// The subtree that the user names, with dots or slashes between its keys; "." is the whole tree.
WeightsKey weights_at(std::span<const Leaf> leaves, std::string_view key, std::string_view where);

/// Whether `key`, as a user gives it, names `path`.
bool key_names(std::string_view key, const KeyPath& path);

}  // namespace reshard
