// The recipe that places pieces in a larger shape.
#include <algorithm>

#include "core/tensor.h"

namespace reshard {
namespace {

/// The axis on which the pieces have the most distinct starts. Searching along it is fastest.
size_t most_cut_axis(const std::vector<Piece>& pieces, size_t rank) {
  size_t best_axis = 0;
  int64_t most_cuts = 0;
  Dims starts(pieces.size());
  for (size_t axis = 0; axis < rank; ++axis) {
    std::ranges::transform(pieces, starts.begin(), [&](const Piece& p) { return p.origin[axis]; });
    std::ranges::sort(starts);
    const int64_t cuts = std::unique(starts.begin(), starts.end()) - starts.begin();
    if (cuts > most_cuts) {
      most_cuts = cuts;
      best_axis = axis;
    }
  }
  return best_axis;
}

class Assembled final : public Recipe {
 public:
  /// Requires a rank above zero, and pieces that are not empty and lie within the shape.
  Assembled(DType dtype, Dims shape, std::vector<Piece> pieces)
      : Recipe(dtype, std::move(shape)), axis_(most_cut_axis(pieces, this->shape().size())) {
    std::ranges::stable_sort(pieces, {}, [&](const Piece& piece) { return piece.origin[axis_]; });
    boxes_.reserve(pieces.size());
    tensors_.reserve(pieces.size());
    reach_.reserve(pieces.size());
    for (Piece& piece : pieces) {
      boxes_.push_back({std::move(piece.origin), piece.tensor.shape()});
      tensors_.push_back(std::move(piece.tensor));
      reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), boxes_.back().end(axis_)));
    }
    check_cover();
    inherit_from(tensors_);
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    Placement inner = placement;
    for (size_t i = first_candidate(box); is_candidate(i, box); ++i) {
      if (!overlap(boxes_[i], box)) continue;
      Box part = intersection(boxes_[i], box);
      inner.offset = placement.offset;
      for (size_t axis = 0; axis < box.rank(); ++axis) {
        inner.offset += (part.origin[axis] - box.origin[axis]) * placement.strides[axis];
        part.origin[axis] -= boxes_[i].origin[axis];
      }
      tensors_[i].visit_runs(part, inner, visit);
    }
  }

  std::span<const Tensor> inputs() const override { return tensors_; }

 private:
  size_t first_candidate(const Box& box) const {
    return std::ranges::upper_bound(reach_, box.origin[axis_]) - reach_.begin();
  }
  bool is_candidate(size_t i, const Box& box) const {
    return i < boxes_.size() && boxes_[i].origin[axis_] < box.end(axis_);
  }

  void check_cover() const {
    int64_t covered = 0;
    for (size_t i = 0; i < boxes_.size(); ++i) {
      for (size_t later = i + 1; is_candidate(later, boxes_[i]); ++later) {
        if (overlap(boxes_[i], boxes_[later])) {
          throw Malformed("its pieces {} and {} overlap", to_string(boxes_[i]),
                          to_string(boxes_[later]));
        }
      }
      covered += boxes_[i].numel();
    }
    if (covered != numel_of(shape())) {
      throw Malformed("there is a gap: its pieces cover {} of the {} elements of shape {}", covered,
                      numel_of(shape()), to_string(shape()));
    }
  }

  size_t axis_;
  std::vector<Box> boxes_;  ///< Ordered by their start on `axis_`.
  std::vector<Tensor> tensors_;
  Dims reach_;  ///< The furthest end on `axis_` among the boxes so far.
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
