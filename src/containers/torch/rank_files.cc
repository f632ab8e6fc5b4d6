#include "containers/torch/rank_files.h"

#include "base/prefetcher.h"
#include "containers/torch/load.h"
#include "storage/input_file.h"

namespace reshard {

RankFiles::RankFiles(const std::function<Location(int64_t)>& path_of, int64_t least_ranks) {
  files_.push_back(path_of(0));
  if (is_file(files_[0])) {
    add_rank(0, load_torch(open_file(files_[0])));
  } else if (least_ranks > 1 && is_file(path_of(least_ranks - 1))) {
    // The last file knows the number of ranks too, so the error can name every missing file.
    world_size_ = RankFiles(path_of(least_ranks - 1)).world_size_;
  }
  const int64_t ranks = std::max(least_ranks, world_size_);
  if (ranks > kMaxWorldSize) throw damaged("{}: it claims {} ranks", files_[0], ranks);
  for (int64_t rank = 1; rank < ranks; ++rank) files_.push_back(path_of(rank));
  require_files(files_, formatted("a checkpoint of {} ranks", ranks));
  Prefetcher<Document> others(files_[0].context(), files_.size() - 1,
                              [this](size_t i) { return load_torch(open_file(files_[i + 1])); });
  for (size_t rank = 1; rank < files_.size(); ++rank) add_rank(rank, others.next());
}

RankFiles::RankFiles(const Location& lone_file) : files_{lone_file} {
  add_rank(0, load_torch(open_file(lone_file)));
}

void RankFiles::add_rank(size_t rank, const Document& document) {
  const std::string file = files_[rank].string();
  std::vector<TreeLeaf> leaves = reading(file, [&] { return flatten_tree(document.root); });
  if (rank == 0) {
    for (const TreeLeaf& leaf : leaves) {
      Item& item = items_.emplace_back(Item{.path = leaf.path});
      if (!is_tensor_call(leaf.value)) item.value = Document{document.arena, leaf.value};
    }
  }
  std::erase_if(leaves, [](const TreeLeaf& leaf) { return !is_tensor_call(leaf.value); });

  // Ranks run the same code, so their tensors come in the same order.
  TensorRebuilder rebuilder(file);
  auto leaf = leaves.begin();
  for (Item& item : items_) {
    if (item.value) continue;
    if (leaf == leaves.end() || leaf->path != item.path) {
      throw mixed(rank, formatted("it does not have '{}' in its place", dotted(item.path)));
    }
    reading(formatted("{}: '{}'", file, dotted(item.path)),
            [&] { add_tensor(rank, leaf->value, rebuilder, item); });
    if (item.sharded_class == "DTensor" && first_dtensor_.root.is_none())
      first_dtensor_ = {document.arena, leaf->value};
    ++leaf;
  }
  if (leaf != leaves.end()) throw mixed(rank, formatted("it also has '{}'", dotted(leaf->path)));
}

void RankFiles::add_tensor(size_t rank, Value call, TensorRebuilder& rebuilder, Item& item) {
  const std::string name = dotted(item.path);
  const std::optional<WrapperTensor> wrapper = wrapper_of(call);
  std::optional<LocalShards> shards;
  if (wrapper) shards = local_shards(*wrapper, rebuilder, name);
  if (!wrapper || !shards) {
    if (item.mesh) throw mixed(rank, formatted("its '{}' is not sharded", name));
    const Tensor tensor = rebuilder.rebuild(call, name);
    if (rank == 0) std::tie(item.dtype, item.shape) = std::pair(tensor.dtype(), tensor.shape());
    item.pieces.push_back({rank, {Dims(tensor.rank(), 0), tensor}});
    return;
  }

  if (rank == 0) {
    item.mesh = shards->mesh;
    item.sharded_class = wrapper->class_name;
    std::tie(item.dtype, item.shape) = std::tie(wrapper->dtype, wrapper->shape);
    if (!has_shards_ || numel_of(shards->mesh) > world_size_) {
      world_size_ = numel_of(shards->mesh);
      widest_item_ = &item;
      ranks_by_place_.clear();
      degrees_ = shards->degrees;
    }
    has_shards_ = true;
  }
  if (item.mesh != shards->mesh || item.sharded_class != wrapper->class_name ||
      item.dtype != wrapper->dtype || item.shape != wrapper->shape) {
    throw mixed(rank, formatted("its '{}' is a {} of {}{} on a mesh of {}", name,
                                wrapper->class_name, name_of(wrapper->dtype),
                                to_string(wrapper->shape), to_string(shards->mesh)));
  }
  check_place(rank, *shards, item);
  for (Piece& piece : shards->pieces) item.pieces.push_back({rank, std::move(piece)});
}

void RankFiles::check_place(size_t rank, const LocalShards& shards, const Item& item) {
  if (rank > 0 && shards.rank && std::cmp_not_equal(*shards.rank, rank)) {
    throw damaged("{}: it was saved by rank {}", files_[rank], *shards.rank)
        .with_hint("it may be a copy of another rank's file");
  }
  if (&item != widest_item_ || shards.coordinate.empty()) return;
  const auto [holder, is_new] = ranks_by_place_.emplace(shards.coordinate, rank);
  if (!is_new && std::ssize(files_) == world_size_) {
    throw damaged("{}: it holds the same shards as {}, so its own rank's are missing", files_[rank],
                  files_[holder->second].filename())
        .with_hint("one may be a copy of the other");
  }
}

Error RankFiles::mixed(size_t rank, std::string_view difference) const {
  return damaged("{}: it does not belong with {}: {}", files_[rank], files_[0].filename(),
                 difference)
      .with_cause(Cause::kMixedSaves);
}

Tensor RankFiles::join_tensor(const Item& item) const {
  const std::string name = dotted(item.path);
  for (const HeldPiece& held : item.pieces) {
    const Tensor& tensor = held.piece.tensor;
    if (const Error* problem = tensor.problem()) {
      return Tensor::unreadable(item.dtype, item.shape, *problem);
    }
    if (!item.mesh && !tensor.has_type_of(item.pieces[0].piece.tensor)) {
      return Tensor::unreadable(
          item.dtype, item.shape,
          unsupported("{}: '{}' is {} here but {} in {}, and nothing says how they join",
                      files_[held.file], name, tensor.describe(),
                      item.pieces[0].piece.tensor.describe(), files_[0].filename()));
    }
  }
  // Beside sharded weights a plain tensor is a buffer, which each rank may update in its own way.
  // Where nothing is sharded, tensors that differ may be pieces.
  const bool must_match =
      item.mesh || !has_shards_ || !may_differ_by_rank(name, item.dtype, item.shape);
  try {
    return join_pieces(item.dtype, item.shape, item.pieces, files_, must_match);
  } catch (const Malformed& problem) {
    const Error error = damaged("{}: '{}': {}", files_[0], name, problem.what());
    if (files_.size() > 1) throw error.with_cause(Cause::kMixedSaves);
    throw error.with_hint(
        "this is one rank's file; the others must lie beside it, named as "
        "accelerate or verl name them");
  }
}

Leaf RankFiles::join(const Item& item) {
  if (item.value) return Leaf::of_value(item.path, *item.value);
  if (files_.size() == 1 && !item.mesh) return {item.path, item.pieces[0].piece.tensor};
  // Names that are tied on every rank stay tied.
  std::vector<const void*> identities;
  for (const HeldPiece& held : item.pieces) {
    if (held.piece.tensor.numel() > 0) identities.push_back(held.piece.tensor.identity());
  }
  if (const auto known = joined_.find(identities);
      known != joined_.end() && !identities.empty() && known->second.shape() == item.shape) {
    return {item.path, known->second};
  }
  const Tensor tensor = join_tensor(item);
  joined_.emplace(std::move(identities), tensor);
  return {item.path, tensor};
}

StateDict RankFiles::join_all() {
  return mapped(items_, [&](const Item& item) { return join(item); });
}

}  // namespace reshard
