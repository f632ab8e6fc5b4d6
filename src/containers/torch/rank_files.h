// One torch.save file per rank, each with that rank's share of one tree. A lone file is the case
// of one rank.
#pragma once

#include "containers/held_pieces.h"
#include "containers/torch/shards.h"
#include "containers/torch/tree.h"

namespace reshard {

class RankFiles {
 public:
  /// What all ranks have under one key.
  struct Item {
    KeyPath path;
    /// The first rank's value, if the item is not a tensor.
    std::optional<Document> value;
    /// The mesh's shape, for a DTensor or ShardedTensor. Other tensors have one piece per rank.
    std::optional<Dims> mesh;
    std::string sharded_class;
    DType dtype = DType::kUInt8;
    Dims shape;
    std::vector<HeldPiece> pieces;
  };

  /// Reads `least_ranks` files, or more if the first says that there are more.
  RankFiles(const std::function<Location(int64_t rank)>& path_of, int64_t least_ranks);
  explicit RankFiles(const Location& lone_file);

  const std::vector<Location>& files() const { return files_; }
  const std::vector<Item>& items() const { return items_; }
  const Degrees& degrees() const { return degrees_; }

  /// The call that rebuilds the first rank's first DTensor, or None.
  const Document& first_dtensor() const { return first_dtensor_; }

  /// Gives an item's whole tensor, or its value. Each rank's plain tensor counts as a whole copy.
  Leaf join(const Item& item);
  StateDict join_all();

 private:
  void add_rank(size_t rank, const Document& document);
  void add_tensor(size_t rank, Value call, TensorRebuilder& rebuilder, Item& item);
  void check_place(size_t rank, const LocalShards& shards, const Item& item);
  Error mixed(size_t rank, std::string_view difference) const;
  Tensor join_tensor(const Item& item) const;

  std::vector<Location> files_;
  std::vector<Item> items_;
  /// The size of the largest mesh, the first item on it, and the rank at each of its coordinates.
  int64_t world_size_ = 1;
  const Item* widest_item_ = nullptr;
  std::map<Dims, size_t> ranks_by_place_;
  Degrees degrees_;
  Document first_dtensor_;
  bool has_shards_ = false;
  std::map<std::vector<const void*>, Tensor> joined_;
};

}  // namespace reshard
