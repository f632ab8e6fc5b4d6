// Finds the tensors in the tree that a torch.save file holds.
#pragma once

#include "core/state_dict.h"

namespace reshard {

struct TreeLeaf {
  KeyPath path;
  Value value;
};

/// Splits a tree into leaves, each a tensor or a subtree without any tensor that a path could name.
/// A pickled nn.Module gives the entries of its state_dict(). Throws Malformed.
std::vector<TreeLeaf> flatten_tree(Value root);

}  // namespace reshard
