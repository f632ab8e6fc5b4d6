// The recipe that places pieces in a larger shape.
#include <algorithm>
#include <numeric>

#include "core/tensor.h"

namespace reshard {
namespace {

class ListedPieces final : public PieceTable {
 public:
  explicit ListedPieces(std::vector<Piece> pieces) {
    tensors_.reserve(pieces.size());
    for (Piece& piece : pieces) {
      origins_.insert(origins_.end(), piece.origin.begin(), piece.origin.end());
      tensors_.push_back(std::move(piece.tensor));
    }
  }

  size_t size() const override { return tensors_.size(); }
  std::span<const int64_t> origin(size_t piece) const override {
    return std::span(origins_).subspan(piece * tensors_[0].rank(), tensors_[0].rank());
  }
  std::span<const int64_t> shape(size_t piece) const override { return tensors_[piece].shape(); }
  void visit_runs(size_t piece, const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    tensors_[piece].visit_runs(box, placement, visit);
  }
  std::span<const Tensor> tensors() const override { return tensors_; }

 private:
  Dims origins_;
  std::vector<Tensor> tensors_;
};

/// The axis on which the pieces have the most distinct starts. Searching along it is fastest.
size_t most_cut_axis(const PieceTable& pieces, size_t rank) {
  size_t best_axis = 0;
  size_t most_cuts = 0;
  Dims starts(pieces.size());
  for (size_t axis = 0; axis < rank && most_cuts < pieces.size(); ++axis) {
    for (size_t i = 0; i < starts.size(); ++i) starts[i] = pieces.origin(i)[axis];
    if (!std::ranges::is_sorted(starts)) std::ranges::sort(starts);
    const size_t cuts = std::unique(starts.begin(), starts.end()) - starts.begin();
    if (cuts > most_cuts) {
      most_cuts = cuts;
      best_axis = axis;
    }
  }
  return best_axis;
}

class Assembled final : public Recipe {
 public:
  Assembled(DType dtype, Dims shape, std::unique_ptr<const PieceTable> pieces)
      : Recipe(dtype, std::move(shape)),
        pieces_(std::move(pieces)),
        axis_(most_cut_axis(*pieces_, this->shape().size())),
        order_(pieces_->size()) {
    std::iota(order_.begin(), order_.end(), 0);
    const auto start_of = [&](size_t piece) { return pieces_->origin(piece)[axis_]; };
    if (!std::ranges::is_sorted(order_, {}, start_of))
      std::ranges::stable_sort(order_, {}, start_of);
    reach_.reserve(order_.size());
    for (const size_t piece : order_) {
      const int64_t end = start_of(piece) + pieces_->shape(piece)[axis_];
      reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), end));
    }
    check_cover();
    inherit_from(pieces_->tensors());
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    Placement inner = placement;
    Box part = box;
    const size_t first = std::ranges::upper_bound(reach_, box.origin[axis_]) - reach_.begin();
    for (size_t i = first; starts_before(i, box.end(axis_)); ++i) {
      if (!find_part(order_[i], box, part)) continue;
      const std::span<const int64_t> origin = pieces_->origin(order_[i]);
      inner.offset = placement.offset;
      for (size_t axis = 0; axis < box.rank(); ++axis)
        inner.offset +=
            (origin[axis] + part.origin[axis] - box.origin[axis]) * placement.strides[axis];
      pieces_->visit_runs(order_[i], part, inner, visit);
    }
  }

  std::span<const Tensor> inputs() const override { return pieces_->tensors(); }

 private:
  bool starts_before(size_t i, int64_t end) const {
    return i < order_.size() && pieces_->origin(order_[i])[axis_] < end;
  }

  /// Sets `part` to what a piece has of `box`, in the piece's own indices. False if that is
  /// nothing.
  bool find_part(size_t piece, const Box& box, Box& part) const {
    const std::span<const int64_t> origin = pieces_->origin(piece);
    const std::span<const int64_t> shape = pieces_->shape(piece);
    for (size_t axis = 0; axis < box.rank(); ++axis) {
      part.origin[axis] = std::max<int64_t>(box.origin[axis] - origin[axis], 0);
      part.shape[axis] = std::min(box.end(axis) - origin[axis], shape[axis]) - part.origin[axis];
      if (part.shape[axis] <= 0) return false;
    }
    return true;
  }

  Box box_of(size_t piece) const {
    const std::span<const int64_t> origin = pieces_->origin(piece);
    const std::span<const int64_t> shape = pieces_->shape(piece);
    return {{origin.begin(), origin.end()}, {shape.begin(), shape.end()}};
  }

  void check_cover() const {
    int64_t covered = 0;
    Box part = Box::whole(shape());
    for (size_t i = 0; i < order_.size(); ++i) {
      if (starts_before(i + 1, reach_[i])) {
        const Box box = box_of(order_[i]);
        for (size_t later = i + 1; starts_before(later, box.end(axis_)); ++later) {
          if (find_part(order_[later], box, part))
            throw Malformed("its pieces {} and {} overlap", to_string(box),
                            to_string(box_of(order_[later])));
        }
      }
      covered += numel_of(pieces_->shape(order_[i]));
    }
    if (covered != numel_of(shape())) {
      throw Malformed("there is a gap: its pieces cover {} of the {} elements of shape {}", covered,
                      numel_of(shape()), to_string(shape()));
    }
  }

  std::unique_ptr<const PieceTable> pieces_;
  size_t axis_;
  std::vector<uint32_t> order_;  ///< The pieces, by their start on `axis_`.
  Dims reach_;  ///< The furthest end on `axis_` among the pieces so far, in that order.
};

}  // namespace

Tensor Tensor::from_pieces(DType dtype, Dims shape, std::vector<Piece> pieces) {
  std::erase_if(pieces, [](const Piece& piece) { return piece.tensor.numel() == 0; });
  for (const Piece& piece : pieces) {
    if (piece.tensor.dtype() != dtype || !piece.box().fits_in(shape)) {
      throw Malformed("the piece {} at {} does not fit in {}{}", piece.tensor.describe(),
                      to_string(piece.origin), name_of(dtype), to_string(shape));
    }
  }
  if (pieces.size() == 1 && pieces[0].tensor.shape() == shape) return pieces[0].tensor;
  if (shape.empty()) throw Malformed("a scalar is stored in {} pieces", pieces.size());
  return from_table(dtype, std::move(shape), std::make_unique<ListedPieces>(std::move(pieces)));
}

Tensor Tensor::from_table(DType dtype, Dims shape, std::unique_ptr<const PieceTable> pieces) {
  return Tensor(std::make_shared<Assembled>(dtype, std::move(shape), std::move(pieces)));
}

Tensor Tensor::concatenate(std::span<const Tensor> parts, size_t axis) {
  Dims shape = parts.front().shape();
  if (axis >= shape.size()) throw Malformed("the shape {} has no axis {}", to_string(shape), axis);
  std::vector<Piece> pieces;
  Dims origin(shape.size(), 0);
  for (const Tensor& part : parts) {
    if (part.rank() == shape.size()) shape[axis] = part.shape()[axis];
    if (part.shape() != shape) {
      throw Malformed("pieces of shapes {} and {} cannot be joined on axis {}",
                      to_string(parts.front().shape()), to_string(part.shape()), axis);
    }
    pieces.push_back({origin, part});
    origin[axis] = checked_add(origin[axis], shape[axis]);
  }
  shape[axis] = origin[axis];
  return from_pieces(parts.front().dtype(), std::move(shape), std::move(pieces));
}

}  // namespace reshard
