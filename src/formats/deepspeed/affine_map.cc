#include "formats/deepspeed/affine_map.h"

#include <algorithm>
#include <map>

namespace reshard::deepspeed {
namespace {

/// Turns an offset and strides into the origin of a box within `outer`.
Dims origin_in(const Dims& outer, const Dims& shape, Value place) {
  int64_t offset = place.at(0).integer();
  const Dims strides = place.at(1).dims();
  const Dims dense = dense_strides(outer);
  if (offset < 0 || offset >= numel_of(outer))
    throw Malformed("a piece starts at {}, outside {}", offset, to_string(outer));
  bool is_box = shape.size() == outer.size() && strides.size() == outer.size();
  Dims origin;
  for (size_t axis = 0; is_box && axis < outer.size(); ++axis) {
    is_box = shape[axis] == 1 || strides[axis] == dense[axis];
    origin.push_back(offset / dense[axis]);
    offset %= dense[axis];
  }
  if (!is_box || !Box{origin, shape}.fits_in(outer)) {
    throw Malformed("a piece of shape {} with the strides {} is no block of {}", to_string(shape),
                    to_string(strides), to_string(outer));
  }
  return origin;
}

/// Folds `shape` to as many axes as `tensor` has. A map may see the rows of a weight as several
/// axes, such as experts and their rows.
Dims with_axes_of(const Tensor& tensor, const Dims& shape) {
  if (tensor.rank() == shape.size()) return shape;
  if (tensor.rank() == 1) return {numel_of(shape)};
  if (tensor.rank() != 2 || shape.size() < 2)
    throw Malformed("the shape {} does not describe {}", to_string(shape), tensor.describe());
  return {numel_of(std::span(shape).first(shape.size() - 1)), shape.back()};
}

Tensor viewed_as(const Tensor& tensor, const Dims& shape) {
  if (tensor.shape() != with_axes_of(tensor, shape))
    throw Malformed("it is {}, but affine_map has {}", tensor.describe(), to_string(shape));
  return tensor.reshape(shape);
}

}  // namespace

AffineMap::AffineMap(Dims shape, std::vector<Shard> shards)
    : shape_(std::move(shape)), shards_(std::move(shards)) {
  if (shards_.empty()) throw Malformed("it lists no ranks");
  // Tensor::from_pieces checks that its pieces cover the shape, so a trial with zeros checks the
  // map.
  const Tensor whole = Tensor::zeros(DType::kUInt8, shape_);
  std::vector<Tensor> parts;
  for (int64_t rank = 0; rank < ranks(); ++rank) parts.push_back(shard_of(whole, rank));
  join(parts, std::vector<std::string>(parts.size()));
}

AffineMap AffineMap::parse(Value entry) {
  constexpr int64_t kMostPieces = 1 << 14;
  const Dims shape = entry.at("logical_shape").dims();
  checked_numel(shape);
  std::vector<Shard> shards;
  int64_t pieces = 0;
  for (const auto& [rank, saved] : entry.at("ranks").pairs()) {
    if (rank.integer() != std::ssize(shards))
      throw Malformed("it lists rank {} where rank {} belongs", rank.integer(), shards.size());
    Shard& shard = shards.emplace_back(Shard{saved.at("shard_shape").dims()});
    checked_numel(shard.shape);
    for (const Value piece : saved.at("pieces").items()) {
      if (++pieces > kMostPieces) throw Malformed("it has more than {} pieces", kMostPieces);
      if (piece.find("scale") && piece.at("scale").real() != 1)
        throw Malformed("a piece has a scale, which cannot be undone exactly");
      const Dims own = piece.at("shape").dims();
      if (checked_numel(own) == 0) continue;
      shard.blocks.push_back({{origin_in(shape, own, piece.at("source")), own},
                              origin_in(shard.shape, own, piece.at("dest"))});
    }
    std::ranges::sort(shard.blocks, {}, &Block::origin_in_shard);
  }
  return {shape, std::move(shards)};
}

bool AffineMap::agrees_with(const Cut& cut) const {
  if (std::ranges::any_of(
          shards_, [&](const Shard& one) { return one.blocks.size() != cut.sections.size(); }))
    return false;
  if (!cut.axis)
    return std::ranges::all_of(shards_, [&](const Shard& one) { return one.shape == shape_; });
  if (*cut.axis >= shape_.size() || shape_.size() > 2) return false;
  Box next = Box::whole(shape_);
  for (size_t section = 0; section < cut.sections.size(); ++section) {
    for (const Shard& shard : shards_) {
      const Box& box = shard.blocks[section].box;
      next.shape[*cut.axis] = box.shape[*cut.axis];
      if (box != next) return false;
      next.origin[*cut.axis] = box.end(*cut.axis);
    }
  }
  return true;
}

Tensor AffineMap::join(std::span<const Tensor> shards, std::span<const std::string> files) const {
  if (shards.size() != shards_.size())
    throw Malformed("affine_map is for {} ranks, but there are {}", ranks(), shards.size());
  // For each block of the whole, every rank's copy of it.
  std::map<Box, std::vector<std::pair<Tensor, size_t>>> copies;
  for (size_t rank = 0; rank < shards.size(); ++rank) {
    const Tensor shard = viewed_as(shards[rank], shards_[rank].shape);
    for (const auto& [box, origin] : shards_[rank].blocks)
      copies[box].emplace_back(shard.slice({origin, box.shape}), rank);
  }
  std::vector<Piece> pieces;
  for (const auto& [box, held] : copies) {
    const auto& [kept, first_rank] = held[0];
    std::vector<Replica> replicas;
    for (const auto& [copy, rank] : std::span(held).subspan(1))
      replicas.push_back({kept, copy, files[first_rank], files[rank]});
    pieces.push_back({box.origin, kept.with_replicas(std::move(replicas))});
  }
  return Tensor::from_pieces(shards[0].dtype(), shape_, std::move(pieces))
      .reshape(with_axes_of(shards[0], shape_));
}

Tensor AffineMap::shard_of(const Tensor& whole, int64_t rank) const {
  const Tensor viewed = viewed_as(whole, shape_);
  const Shard& shard = shards_[rank];
  std::vector<Piece> pieces;
  pieces.reserve(shard.blocks.size());
  for (const auto& [box, origin] : shard.blocks) pieces.push_back({origin, viewed.slice(box)});
  return Tensor::from_pieces(whole.dtype(), shard.shape, std::move(pieces))
      .reshape(with_axes_of(whole, shard.shape));
}

}  // namespace reshard::deepspeed
