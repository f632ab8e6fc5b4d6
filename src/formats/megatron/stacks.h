// torch_dist stacks the layers of a model into one tensor, with the layer as its first axis, unless
// the layers differ. It stacks a layer's experts in the same way:
//
//   decoder.layers.mlp.experts.experts.linear_fc1.weight[l, e]
//     is decoder.layers.l.mlp.experts.local_experts.e.linear_fc1.weight
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Appends a parameter for each layer and expert in `stored`, or `stored` itself if it is no stack.
void unstack(const Parameter& stored, std::vector<Parameter>& parameters);

/// Records in the checkpoint whether the layers among its `stored` tensors were stacked.
void remember_stacking(std::span<const Parameter> stored, Checkpoint& checkpoint);
/// What `remember_stacking` has recorded. It is unset unless the checkpoint is from torch_dist.
std::optional<bool> had_stacked_layers(const Checkpoint& checkpoint);
/// Whether the layers of a vision tower are to be stacked. They are unless the source's were not.
bool stacks_tower(const Checkpoint& checkpoint);

struct Stack {
  Parameter parameter;
  /// The lengths of the axes that stacking added.
  Dims axes;
};

/// Stacks the experts, and if asked the layers. Throws Malformed if their shapes differ.
std::vector<Stack> stack(std::span<const Parameter> parameters, bool stacks_layers,
                         bool stacks_tower);

}  // namespace reshard
