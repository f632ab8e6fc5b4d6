// What one rank's pickle of a DTensor or a ShardedTensor says about the whole tensor.
#pragma once

#include "containers/torch/rebuild.h"
#include "core/checkpoint.h"

namespace reshard {

struct LocalShards {
  std::vector<Piece> pieces;
  /// The shape of the mesh of ranks that share the tensor, and this rank's coordinate in it.
  Dims mesh;
  Dims coordinate;
  /// The rank that saved it, where that is recorded.
  std::optional<int64_t> rank;
  Degrees degrees;
};

/// Reads the shards of a DTensor or a ShardedTensor, and returns nothing for another subclass.
/// Throws Malformed for a layout that is not made of boxes.
std::optional<LocalShards> local_shards(const WrapperTensor& wrapper, TensorRebuilder& rebuilder,
                                        std::string_view name);

}  // namespace reshard
