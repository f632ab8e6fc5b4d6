// The distributed optimizer as torch_dist saves it by default from release 0.14 on: the flat
// buffers of each model-parallel rank, without names.
#pragma once

#include <map>

#include "core/checkpoint.h"

namespace reshard {

/// Deals the weights out as they were, to cut the buffers. `live` has the checkpoint's parameters
/// in the same order, under the names of the model that ran.
void add_flat_state(Checkpoint& checkpoint, const Checkpoint& live,
                    const std::map<std::string, Leaf>& items);

/// Each item that is no tensor is a list of one.
Document item_of(const Leaf& leaf);

}  // namespace reshard
