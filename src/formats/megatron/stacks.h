// torch_dist keeps all layers of a model in one tensor, with the layer as its first axis, unless
// they are unlike; and likewise a layer's experts:
//
//   decoder.layers.mlp.experts.experts.linear_fc1.weight[l, e]
//     is decoder.layers.l.mlp.experts.local_experts.e.linear_fc1.weight
#pragma once

#include "core/checkpoint.h"

namespace reshard {

void unstack(const Parameter& stored, std::vector<Parameter>& parameters);

/// Records in the checkpoint whether the layers among its `stored` tensors were stacked.
void remember_stacking(std::span<const Parameter> stored, Checkpoint& checkpoint);
/// Unset unless it was read from torch_dist.
std::optional<bool> had_stacked_layers(const Checkpoint& checkpoint);
struct Stack {
  Parameter parameter;
  /// The lengths of the axes that stacking added.
  Dims axes;
};

/// The inverse. Throws Malformed if the members of a stack differ in shape.
std::vector<Stack> stack(std::span<const Parameter> parameters, bool stacks_layers);

}  // namespace reshard
