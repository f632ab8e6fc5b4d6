// How the tensor-parallel ranks of a DeepSpeed run cut each parameter. From release 0.20 on, AutoTP
// saves a map of that for each parameter in universal_checkpoint_info:
//
//   {"logical_shape": [...],
//    "ranks": {0: {"shard_shape": [...],
//                  "pieces": [{"shape": [...],
//                              "source": [offset, strides],     in the whole parameter
//                              "dest": [offset, strides]}]}}}   in the rank's shard
//
// Offsets and strides count elements. Ranks that list the same piece hold copies of it.
#pragma once

#include "core/checkpoint.h"
#include "core/partition.h"
#include "core/value.h"

namespace reshard::deepspeed {

class AffineMap {
 public:
  /// A box of elements that a rank holds.
  struct Block {
    /// The block's place in the whole parameter.
    Box box;
    Dims origin_in_shard;
  };
  struct Shard {
    Dims shape;
    std::vector<Block> blocks;
  };

  /// Throws Malformed unless the blocks fill each shard and the whole exactly.
  AffineMap(Dims shape, std::vector<Shard> shards);
  static AffineMap parse(Value entry);

  int64_t ranks() const { return std::ssize(shards_); }
  /// Whether `cut` puts the blocks in the same order, and so describes other degrees too.
  bool agrees_with(const Cut& cut) const;

  /// Makes the whole parameter from each rank's shard. `files` name the ranks' files for messages.
  Tensor join(std::span<const Tensor> shards, std::span<const std::string> files) const;
  Tensor shard_of(const Tensor& whole, int64_t rank) const;

 private:
  Dims shape_;
  std::vector<Shard> shards_;
};

/// Makes partition rules from universal_checkpoint_info, or else from the names of Megatron's
/// modules. `parameters` may be those of the whole model or of one tensor rank.
std::vector<Rule> join_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters);

}  // namespace reshard::deepspeed
