// Finds the tensors in the tree that a torch.save file holds.
#pragma once

#include <vector>

#include "core/state_dict.h"

namespace reshard {

struct TreeLeaf {
  KeyPath path;
  Value value;
};

/// Descends wherever there are tensors, so each leaf is a tensor or a value without any that could
/// be named. A pickled nn.Module gives the entries of its state_dict(). Throws Malformed.
std::vector<TreeLeaf> flatten_tree(Value root);

}  // namespace reshard
