// What one rank's pickle of a DTensor or a ShardedTensor says about the whole tensor.
#pragma once

#include <optional>
#include <vector>

#include "containers/torch/rebuild.h"
#include "core/checkpoint.h"

namespace reshard {

struct LocalShards {
  std::vector<Piece> pieces;
  /// The ranks that the tensor is spread over, and this rank's place among them.
  Dims mesh;
  Dims coordinate;
  /// The rank that saved it, where that is recorded.
  std::optional<int64_t> rank;
  Degrees degrees;
};

/// Unset for a subclass that is neither. Throws Malformed for a layout that is not made of boxes.
std::optional<LocalShards> local_shards(const WrapperTensor& wrapper, TensorRebuilder& rebuilder,
                                        std::string_view name);

}  // namespace reshard
