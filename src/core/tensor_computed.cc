// The recipe whose elements are worked out from those of other tensors.
//
// To the engine the result is one more source, which holds the elements in row-major order. So
// slices, casts, tiles and windows treat it as they treat stored bytes.

#include <atomic>

#include "core/tensor.h"

namespace reshard {
namespace {

class ComputedSource final : public Source {
 public:
  explicit ComputedSource(Computation computation) : computation_(std::move(computation)) {}

  std::unique_ptr<Reader> open() const override {
    throw std::logic_error("a computed source has no bytes to open");
  }
  std::string name() const override { return "a computed tensor"; }
  int64_t size_bytes() const override {
    return computation_.operands[0].numel() * width_of(computation_.dtype);
  }
  const Computation* computation() const override { return &computation_; }
  bool is_sequential() const override { return is_sequential_; }

  /// Opens the operands, which shows whether any of them is a stream.
  void open_operands() const {
    if (is_open_) return;
    for (const Tensor& operand : computation_.operands) {
      operand.visit_all([&](const Run& run) {
        if (run.source->is_sequential()) is_sequential_ = true;
      });
    }
    is_open_ = true;
  }

 private:
  Computation computation_;
  mutable std::atomic<bool> is_open_ = false;
  mutable std::atomic<bool> is_sequential_ = false;
};

class Computed final : public Recipe {
 public:
  explicit Computed(Computation computation)
      : Recipe(computation.dtype, computation.operands[0].shape()),
        source_(std::make_shared<ComputedSource>(std::move(computation))),
        elements_(Tensor::dense(source_, dtype(), shape())) {
    inherit_from(source_->computation()->operands);
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    if (placement.unopened != nullptr) {
      for (const Tensor& operand : inputs()) operand.visit_runs(box, placement, [](const Run&) {});
      return;
    }
    source_->open_operands();
    elements_.visit_runs(box, placement, visit);
  }

  std::span<const Tensor> inputs() const override { return source_->computation()->operands; }

 private:
  std::shared_ptr<const ComputedSource> source_;
  Tensor elements_;
};

}  // namespace

Tensor Tensor::computed(DType dtype, std::vector<Tensor> operands, Kernel kernel) {
  const Dims& shape = operands.at(0).shape();
  for (const Tensor& operand : operands) {
    if (operand.shape() != shape) {
      throw Malformed("tensors of the shapes {} and {} cannot be combined", to_string(shape),
                      to_string(operand.shape()));
    }
  }
  return Tensor(
      std::make_shared<Computed>(Computation{dtype, std::move(operands), std::move(kernel)}));
}

void Tensor::visit_all_stored(const std::function<void(const Run&)>& visit) const {
  visit_all([&](const Run& run) { visit_stored(run, visit); });
}

void visit_stored(const Run& run, const std::function<void(const Run&)>& visit) {
  const Computation* computation = run.source->computation();
  if (computation == nullptr) {
    visit(run);
    return;
  }
  int64_t last_offset = run.source_offset;
  for (const Run::Axis& axis : run.axes) last_offset += (axis.count - 1) * axis.source_stride;
  const int64_t width = run.source_width();
  for (const Tensor& operand : computation->operands) {
    operand.visit_range(run.source_offset / width, (last_offset / width) + 1, 0,
                        [&](const Run& inner) { visit_stored(inner, visit); });
  }
}

}  // namespace reshard
