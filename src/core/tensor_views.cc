// The recipes that present one other tensor differently.
#include <algorithm>
#include <array>

#include "core/tensor.h"

namespace reshard {
namespace {

class View : public Recipe {
 public:
  View(Tensor base, DType dtype, Dims shape)
      : Recipe(dtype, std::move(shape)), base_(std::move(base)) {
    inherit_from({&base_, 1});
  }

  std::span<const Tensor> inputs() const override { return {&base_, 1}; }

 protected:
  const Tensor& base() const { return base_; }

 private:
  Tensor base_;
};

class Sliced final : public View {
 public:
  Sliced(const Tensor& base, const Box& box)
      : View(base, base.dtype(), box.shape), origin_(box.origin) {}

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    Box shifted = box;
    for (size_t axis = 0; axis < box.rank(); ++axis) shifted.origin[axis] += origin_[axis];
    base().visit_runs(shifted, placement, visit);
  }
  void visit_range(int64_t begin, int64_t end, const RangePlacement& placement,
                   const RunVisitor& visit) const override {
    // Whole rows are a range of the base too.
    if (shape().empty() ||
        !std::ranges::equal(std::span(shape()).subspan(1), std::span(base().shape()).subspan(1)))
      return Recipe::visit_range(begin, end, placement, visit);
    const int64_t first = origin_[0] * numel_of(std::span(shape()).subspan(1));
    base().recipe().visit_range(first + begin, first + end, placement, visit);
  }
  const Dims* slice_origin() const override { return &origin_; }

 private:
  Dims origin_;
};

class Permuted final : public View {
 public:
  Permuted(const Tensor& base, Dims shape, std::vector<size_t> order)
      : View(base, base.dtype(), std::move(shape)), order_(std::move(order)) {}

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    Box inner = box;
    Placement inner_placement = placement;
    for (size_t axis = 0; axis < box.rank(); ++axis) {
      inner.origin[order_[axis]] = box.origin[axis];
      inner.shape[order_[axis]] = box.shape[axis];
      inner_placement.strides[order_[axis]] = placement.strides[axis];
    }
    base().visit_runs(inner, inner_placement, visit);
  }

 private:
  std::vector<size_t> order_;
};

/// A reshape. The axes of the two shapes are paired into groups of equal size: [6, 4] and [2, 3, 4]
/// give 6 ↔ 2 × 3 and 4 ↔ 4. Each group is translated on its own, so a box stays a few boxes unless
/// it cuts across the very axes that are regrouped.
class Reshaped final : public View {
 public:
  Reshaped(const Tensor& base, Dims shape) : View(base, base.dtype(), std::move(shape)) {
    const Dims& outer = this->shape();
    const Dims& inner = base.shape();
    for (size_t o = 0, i = 0; o < outer.size() || i < inner.size();) {
      const size_t outer_begin = o;
      const size_t inner_begin = i;
      int64_t outer_size = o < outer.size() ? outer[o++] : 1;
      int64_t inner_size = i < inner.size() ? inner[i++] : 1;
      while (outer_size != inner_size) {
        if (outer_size < inner_size) {
          outer_size *= outer[o++];
        } else {
          inner_size *= inner[i++];
        }
      }
      groups_.push_back({outer_begin, o - outer_begin, inner_begin, i - inner_begin});
    }
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    Request request{box, placement, visit, Box::whole(base().shape()), placement};
    request.inner_placement.strides.resize(base().rank());
    translate(request, 0, placement.offset);
  }
  void visit_range(int64_t begin, int64_t end, const RangePlacement& placement,
                   const RunVisitor& visit) const override {
    base().recipe().visit_range(begin, end, placement, visit);
  }

 private:
  struct Group {
    size_t outer_begin, outer_rank, inner_begin, inner_rank;
  };
  struct Request {
    const Box& box;
    const Placement& placement;
    const RunVisitor& visit;
    Box inner;
    Placement inner_placement;
  };
  /// The trailing axes of a box that form one range of the group, evenly spaced in the target.
  struct Stretch {
    size_t leading_axes;
    int64_t length = 1;
    int64_t target_stride = 0;
  };

  static Stretch longest_stretch(std::span<const int64_t> sizes, std::span<const int64_t> full,
                                 std::span<const int64_t> target_strides) {
    Stretch stretch{.leading_axes = sizes.size()};
    while (stretch.leading_axes > 0 &&
           stretch.length == numel_of(full.subspan(stretch.leading_axes))) {
      const size_t axis = stretch.leading_axes - 1;
      if (stretch.length == 1) {
        stretch.target_stride = target_strides[axis];
      } else if (sizes[axis] > 1 &&
                 target_strides[axis] != stretch.length * stretch.target_stride) {
        break;
      }
      stretch.length *= sizes[axis];
      --stretch.leading_axes;
    }
    return stretch;
  }

  void translate(Request& request, size_t group_index, int64_t target_offset) const {
    if (group_index == groups_.size()) {
      request.inner_placement.offset = target_offset;
      base().visit_runs(request.inner, request.inner_placement, request.visit);
      return;
    }
    const Group& group = groups_[group_index];
    const auto of_group = [&](const Dims& dims) {
      return std::span(dims).subspan(group.outer_begin, group.outer_rank);
    };
    const auto sizes = of_group(request.box.shape);
    const auto target_strides = of_group(request.placement.strides);
    const auto inner_shape = std::span(base().shape()).subspan(group.inner_begin, group.inner_rank);
    const auto place = [&](const Dims& part, Dims& whole) {
      std::ranges::copy(part, std::span(whole).subspan(group.inner_begin).begin());
    };

    const Stretch stretch = longest_stretch(sizes, of_group(shape()), target_strides);
    const Dims flat_strides = dense_strides(of_group(shape()));
    const int64_t first = dot(of_group(request.box.origin), flat_strides);
    place(dense_strides(inner_shape, stretch.target_stride), request.inner_placement.strides);
    Dims index(stretch.leading_axes, 0);
    do {
      const int64_t begin = first + dot(index, flat_strides);
      int64_t offset = target_offset + dot(index, target_strides);
      for (const Box& part : boxes_of_range(inner_shape, begin, begin + stretch.length)) {
        place(part.origin, request.inner.origin);
        place(part.shape, request.inner.shape);
        translate(request, group_index + 1, offset);
        offset += part.numel() * stretch.target_stride;
      }
    } while (next_index(index, sizes));
  }

  std::vector<Group> groups_;
};

/// Applies a cast or a sign change to each element.
class Mapped final : public View {
 public:
  Mapped(const Tensor& base, Step::Kind kind, DType dtype,
         std::optional<std::string> checked_name = {})
      : View(base, dtype, base.shape()),
        checked_name_(std::move(checked_name)),
        step_{kind, base.dtype(), dtype, checked_name_ ? &*checked_name_ : nullptr} {}

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    Placement inner = placement;
    inner.steps.insert(inner.steps.begin(), step_);
    base().visit_runs(box, inner, visit);
  }

 private:
  std::optional<std::string> checked_name_;
  Step step_;
};

class Replicated final : public View {
 public:
  Replicated(const Tensor& base, std::vector<Replica> replicas)
      : View(base, base.dtype(), base.shape()), replicas_(std::move(replicas)) {
    set_involves_replicas();
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    base().visit_runs(box, placement, visit);
  }
  std::span<const Replica> replicas() const override { return replicas_; }

 private:
  std::vector<Replica> replicas_;
};

}  // namespace

Tensor Tensor::slice(const Box& box) const {
  if (!box.fits_in(shape())) {
    throw Malformed("{} elements at {} lie outside a tensor of shape {}", to_string(box.shape),
                    to_string(box.origin), to_string(shape()));
  }
  if (box.shape == shape()) return *this;
  return Tensor(std::make_shared<Sliced>(*this, box));
}

Tensor Tensor::narrow(size_t axis, int64_t begin, int64_t length) const {
  if (axis >= rank()) throw Malformed("the shape {} has no axis {}", to_string(shape()), axis);
  Box box = Box::whole(shape());
  box.origin[axis] = begin;
  box.shape[axis] = length;
  return slice(box);
}

Tensor Tensor::stepped(size_t axis, int64_t begin, int64_t count, int64_t step) const {
  if (step < 1) throw Malformed("a step must be positive, and is {}", step);
  if (step == 1 || count <= 1) return narrow(axis, begin, count);
  // All but the last position start a whole group of `step`, which a reshape can expose.
  const Tensor groups = narrow(axis, begin, checked_multiply(count - 1, step));
  Dims kept = groups.shape();
  kept[axis] = count - 1;
  Dims exposed = kept;
  exposed.insert(exposed.begin() + static_cast<std::ptrdiff_t>(axis) + 1, step);
  const std::array parts{groups.reshape(exposed).narrow(axis + 1, 0, 1).reshape(kept),
                         narrow(axis, begin + ((count - 1) * step), 1)};
  return concatenate(parts, axis);
}

Tensor Tensor::reshape(Dims shape) const {
  if (checked_numel(shape) != numel()) {
    throw Malformed("{} elements cannot have the shape {}", numel(), to_string(shape));
  }
  if (shape == this->shape()) return *this;
  if (numel() == 0) return zeros(dtype(), std::move(shape));
  return Tensor(std::make_shared<Reshaped>(*this, std::move(shape)));
}

Tensor Tensor::permute(std::vector<size_t> order) const {
  auto permuted = mapped(order, [&](size_t axis) { return shape().at(axis); });
  return Tensor(std::make_shared<Permuted>(*this, std::move(permuted), std::move(order)));
}

Tensor Tensor::cast(DType dtype) const {
  if (dtype == this->dtype()) return *this;
  if (!is_floating(dtype) || !is_floating(this->dtype())) {
    throw Malformed("{} cannot be cast to {}", name_of(this->dtype()), name_of(dtype));
  }
  return Tensor(std::make_shared<Mapped>(*this, Step::Kind::kCast, dtype));
}

Tensor Tensor::checked_cast(DType dtype, std::string name) const {
  if (cast(dtype).identity() == identity()) return *this;
  return Tensor(std::make_shared<Mapped>(*this, Step::Kind::kCast, dtype, std::move(name)));
}

Tensor Tensor::negated() const {
  // PyTorch cannot negate the 8-bit floats either.
  if (info_of(dtype()).arithmetic == Arithmetic::kOpaque ||
      (is_floating(dtype()) && width_of(dtype()) == 1)) {
    throw Malformed("{} cannot be negated", name_of(dtype()));
  }
  return Tensor(std::make_shared<Mapped>(*this, Step::Kind::kNegate, dtype()));
}

Tensor Tensor::conjugated() const {
  if (info_of(dtype()).arithmetic != Arithmetic::kComplex) return *this;
  return Tensor(std::make_shared<Mapped>(*this, Step::Kind::kConjugate, dtype()));
}

Tensor Tensor::untied() const {
  return Tensor(std::make_shared<Sliced>(*this, Box::whole(shape())));
}

Tensor Tensor::with_replicas(std::vector<Replica> replicas) const {
  if (replicas.empty()) return *this;
  for (const Replica& replica : replicas) {
    if (!replica.copy.has_type_of(replica.kept)) {
      throw Malformed("it is {} in {}, but {} in {}", replica.kept.describe(), replica.kept_in,
                      replica.copy.describe(), replica.copy_in);
    }
  }
  return Tensor(std::make_shared<Replicated>(*this, std::move(replicas)));
}

}  // namespace reshard
