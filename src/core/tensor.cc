// The recipes that have no input, and what all tensors share.
#include "core/tensor.h"

#include <mutex>

namespace reshard {
namespace {

class Stored final : public Recipe {
 public:
  Stored(SourcePtr source, DType dtype, Dims shape, int64_t offset_bytes, const Dims& strides)
      : Recipe(dtype, std::move(shape)), source_(std::move(source)), offset_bytes_(offset_bytes) {
    if (strides.size() != this->shape().size()) {
      throw Malformed("the strides {} do not fit the shape {}", to_string(strides),
                      to_string(this->shape()));
    }
    // An empty view may start anywhere, even past the end.
    if (numel_of(this->shape()) > 0) set_strides(strides);
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    Run run{.source = source_.get(),
            .stored_dtype = dtype(),
            .source_offset = offset_bytes_ + dot(box.origin, strides_bytes_),
            .target_offset = placement.offset,
            .steps = placement.steps};
    run.axes.reserve(box.rank());
    for (size_t axis = 0; axis < box.rank(); ++axis) {
      run.axes.push_back({box.shape[axis], strides_bytes_[axis], placement.strides[axis]});
    }
    visit(std::move(run));
  }

  void visit_range(int64_t begin, int64_t end, const RangePlacement& placement,
                   const RunVisitor& visit) const override {
    if (!is_row_major_) return Recipe::visit_range(begin, end, placement, visit);
    const int64_t width = width_of(dtype());
    visit({.source = source_.get(),
           .stored_dtype = dtype(),
           .source_offset = offset_bytes_ + (begin * width),
           .target_offset = placement.offset,
           .axes = {{end - begin, width, placement.stride}},
           .steps = {placement.steps.begin(), placement.steps.end()}});
  }

 private:
  void set_strides(const Dims& strides) {
    const int64_t width = width_of(dtype());
    int64_t end = checked_add(offset_bytes_, width);
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      const int64_t stride = shape()[axis] == 1 ? 0 : checked_multiply(strides[axis], width);
      if (stride < 0) throw Malformed("a tensor has the negative strides {}", to_string(strides));
      end = checked_add(end, checked_multiply(shape()[axis] - 1, stride));
      strides_bytes_.push_back(stride);
      if (shape()[axis] > 1 && strides[axis] != numel_of(std::span(shape()).subspan(axis + 1)))
        is_row_major_ = false;
    }
    if (offset_bytes_ < 0 || end > source_->size_bytes()) {
      throw Malformed("a tensor of shape {} spans bytes {} to {} of a storage that has {}",
                      to_string(shape()), offset_bytes_, end, source_->size_bytes());
    }
  }

  SourcePtr source_;
  int64_t offset_bytes_;
  Dims strides_bytes_;
  bool is_row_major_ = true;
};

class Deferred final : public Recipe {
 public:
  Deferred(DType dtype, Dims shape, std::function<Tensor()> open, Extent item)
      : Recipe(dtype, std::move(shape)), item_(item), open_(std::move(open)) {
    set_involves_deferred();
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    if (placement.unopened != nullptr && item_.file != nullptr && !is_open()) {
      placement.unopened->push_back({item_, this, box.numel() * width_of(dtype())});
    } else {
      opened().visit_runs(box, placement, visit);
    }
  }
  void open() const override { opened(); }

 private:
  bool is_open() const {
    const std::scoped_lock lock(mutex_);
    return opened_.has_value();
  }

  const Tensor& opened() const {
    const std::scoped_lock lock(mutex_);
    if (!opened_) {
      opened_ = open_();
      open_ = nullptr;
    }
    return *opened_;
  }

  Extent item_;
  mutable std::mutex mutex_;
  mutable std::function<Tensor()> open_;
  mutable std::optional<Tensor> opened_;
};

class Unreadable final : public Recipe {
 public:
  Unreadable(DType dtype, Dims shape, Error problem)
      : Recipe(dtype, std::move(shape)), reason_(std::move(problem)) {
    set_problem(reason_);
  }

  void visit_runs(const Box& /*box*/, const Placement& /*placement*/,
                  const RunVisitor& /*visit*/) const override {
    throw Error(reason_);
  }

 private:
  Error reason_;
};

}  // namespace

void Recipe::inherit_from(std::span<const Tensor> inputs) {
  for (const Tensor& input : inputs) {
    if (problem_ == nullptr) problem_ = input.problem();
    involves_replicas_ = involves_replicas_ || input.recipe().involves_replicas();
    involves_deferred_ = involves_deferred_ || input.recipe().involves_deferred();
  }
}

void Recipe::visit_range(int64_t begin, int64_t end, const RangePlacement& placement,
                         const RunVisitor& visit) const {
  Placement of_box{placement.offset,
                   dense_strides(shape(), placement.stride),
                   {placement.steps.begin(), placement.steps.end()},
                   placement.unopened};
  for (const Box& box : boxes_of_range(shape(), begin, end)) {
    visit_runs(box, of_box, visit);
    of_box.offset += box.numel() * placement.stride;
  }
}

Tensor Tensor::stored(SourcePtr source, DType dtype, Dims shape, int64_t offset_bytes,
                      const Dims& strides) {
  return Tensor(
      std::make_shared<Stored>(std::move(source), dtype, std::move(shape), offset_bytes, strides));
}

Tensor Tensor::dense(SourcePtr source, DType dtype, Dims shape, int64_t offset_bytes) {
  checked_numel(shape);
  const Dims strides = dense_strides(shape);
  return stored(std::move(source), dtype, std::move(shape), offset_bytes, strides);
}

Tensor Tensor::bytes_of(SourcePtr source) {
  const int64_t size = source->size_bytes();
  return dense(std::move(source), DType::kUInt8, {size});
}

Tensor Tensor::of_run(const Run& run) {
  Dims shape;
  Dims strides;
  for (const Run::Axis& axis : run.axes) {
    shape.push_back(axis.count);
    strides.push_back(axis.source_stride / run.source_width());
  }
  Tensor tensor = stored(run.source->shared_from_this(), run.stored_dtype, std::move(shape),
                         run.source_offset, strides);
  for (const Step& step : run.steps) {
    if (step.kind == Step::Kind::kCast) tensor = tensor.cast(step.to);
  }
  return tensor;
}

Tensor Tensor::literal(DType dtype, Dims shape, std::string bytes) {
  return dense(memory_source(std::move(bytes)), dtype, std::move(shape));
}

Tensor Tensor::zeros(DType dtype, Dims shape) {
  const Dims strides(shape.size(), 0);
  return stored(memory_source(std::string(width_of(dtype), '\0')), dtype, std::move(shape), 0,
                strides);
}

Tensor Tensor::deferred(DType dtype, Dims shape, std::function<Tensor()> open, Extent item) {
  return Tensor(std::make_shared<Deferred>(dtype, std::move(shape), std::move(open), item));
}

Tensor Tensor::unreadable(DType dtype, Dims shape, Error problem) {
  return Tensor(std::make_shared<Unreadable>(dtype, std::move(shape), std::move(problem)));
}

DType Tensor::dtype() const { return recipe_->dtype(); }

const Dims& Tensor::shape() const { return recipe_->shape(); }

std::string Tensor::describe() const { return std::string(name_of(dtype())) + to_string(shape()); }

const Error* Tensor::problem() const { return recipe_->problem(); }

void Tensor::visit_runs(const Box& box, const Placement& placement, const RunVisitor& visit) const {
  if (!box.is_empty()) recipe_->visit_runs(box, placement, visit);
}

void Tensor::visit_range(int64_t begin, int64_t end, int64_t target_offset, const RunVisitor& visit,
                         std::vector<Unopened>* unopened) const {
  if (begin < end)
    recipe_->visit_range(begin, end, {target_offset, width_of(dtype()), {}, unopened}, visit);
}

}  // namespace reshard
