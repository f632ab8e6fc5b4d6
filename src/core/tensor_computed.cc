// The recipes whose elements are worked out from those of other tensors.
//
// To the engine the result is one more source, which holds the elements in row-major order. So
// slices, casts, tiles and windows treat it as they treat stored bytes.

#include <atomic>

#include "core/computation.h"

namespace reshard {
namespace {

/// Each formula that another one reads has buffers and a small cache of its own.
constexpr int64_t kEvaluatorBytes = 8 * kWindowBytes;

class ComputedSource final : public Source {
 public:
  ComputedSource(Computation computation, int64_t numel)
      : computation_(std::move(computation)), numel_(numel) {}

  std::unique_ptr<Reader> open() const override {
    throw std::logic_error("a computed source has no bytes to open");
  }
  std::string name() const override { return "a computed tensor"; }
  int64_t size_bytes() const override { return numel_ * width_of(computation_.dtype); }
  const Computation* computation() const override { return &computation_; }
  bool is_sequential() const override { return is_sequential_; }
  int64_t cached_bytes() const override {
    return kEvaluatorBytes + computation_.cached_bytes + cached_by_operands_;
  }
  bool is_open() const { return is_open_; }

  /// Opens the operands, which shows whether any of them is a stream.
  void open_operands() const {
    if (is_open_) return;
    int64_t cached_bytes = 0;
    for (const Tensor& operand : computation_.operands) {
      operand.visit_all([&](const Run& run) {
        if (run.source->is_sequential()) is_sequential_ = true;
        cached_bytes = std::max(cached_bytes, run.source->cached_bytes());
      });
    }
    cached_by_operands_ = cached_bytes;
    is_open_ = true;
  }

 private:
  Computation computation_;
  int64_t numel_;
  mutable std::atomic<bool> is_open_ = false;
  mutable std::atomic<bool> is_sequential_ = false;
  mutable std::atomic<int64_t> cached_by_operands_ = 0;
};

class Computed final : public Recipe {
 public:
  Computed(Dims result_shape, Computation computation)
      : Recipe(computation.dtype, std::move(result_shape)),
        source_(std::make_shared<ComputedSource>(std::move(computation), numel_of(shape()))),
        elements_(Tensor::dense(source_, dtype(), shape())) {
    inherit_from(source_->computation()->operands);
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    if (placement.unopened != nullptr && !source_->is_open() && lists_closed(*placement.unopened))
      return;
    source_->open_operands();
    elements_.visit_runs(box, placement, visit);
  }

  std::span<const Tensor> inputs() const override { return source_->computation()->operands; }

 private:
  /// Lists the closed items among the operands, and returns whether there are any.
  bool lists_closed(std::vector<Unopened>& unopened) const {
    const size_t before = unopened.size();
    for (const Tensor& operand : inputs())
      operand.visit_range(0, operand.numel(), 0, [](const Run&) {}, &unopened);
    for (Unopened& one : std::span(unopened).subspan(before)) one.wanted_bytes = 0;
    return unopened.size() > before;
  }

  std::shared_ptr<const ComputedSource> source_;
  Tensor elements_;
};

class Rounded final : public Recipe {
 public:
  Rounded(Tensor exact, Tensor cast)
      : Recipe(cast.dtype(), cast.shape()), exact_(std::move(exact)), cast_(std::move(cast)) {
    inherit_from({&cast_, 1});
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    cast_.visit_runs(box, placement, visit);
  }
  std::span<const Tensor> inputs() const override { return {&cast_, 1}; }
  const Tensor* unrounded() const override { return &exact_; }

 private:
  Tensor exact_;
  Tensor cast_;
};

}  // namespace

std::shared_ptr<OperandCache::Entry> OperandCache::find_or_add(size_t operand, int64_t begin,
                                                               int64_t end) {
  const std::scoped_lock lock(mutex_);
  std::weak_ptr<Entry>& known = entries_[{operand, begin, end}];
  if (std::shared_ptr<Entry> entry = known.lock()) return entry;
  auto entry = std::make_shared<Entry>();
  known = entry;
  std::erase_if(entries_, [](const auto& pair) { return pair.second.expired(); });
  return entry;
}

Tensor Tensor::computed(DType dtype, Dims shape, std::vector<Tensor> operands, Formula formula,
                        int64_t cached_bytes) {
  return Tensor(std::make_shared<Computed>(
      std::move(shape), Computation{dtype, std::move(operands), std::move(formula),
                                    /*is_elementwise=*/false, cached_bytes}));
}

Tensor Tensor::computed(DType dtype, std::vector<Tensor> operands, Kernel kernel) {
  Dims shape = operands.at(0).shape();
  for (const Tensor& operand : operands) {
    if (operand.shape() != shape) {
      throw Malformed("tensors of the shapes {} and {} cannot be combined", to_string(shape),
                      to_string(operand.shape()));
    }
  }
  Formula formula = [count = operands.size(), kernel = std::move(kernel)](
                        Operands& from, int64_t begin, int64_t end, void* result) {
    std::vector<const char*> elements(count);
    for (size_t i = 0; i < count; ++i) elements[i] = from.read<char>(i, begin, end);
    kernel(elements, static_cast<char*>(result), end - begin);
  };
  return Tensor(std::make_shared<Computed>(
      std::move(shape),
      Computation{dtype, std::move(operands), std::move(formula), /*is_elementwise=*/true}));
}

Tensor Tensor::rounded(DType dtype, std::string name) const {
  if (dtype == this->dtype()) return *this;
  return Tensor(
      std::make_shared<Rounded>(unrounded(), unrounded().checked_cast(dtype, std::move(name))));
}

const Tensor& Tensor::unrounded() const {
  const Tensor* exact = recipe_->unrounded();
  return exact != nullptr ? *exact : *this;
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
  if (!computation->is_elementwise) {
    for (const Tensor& operand : computation->operands) operand.visit_all_stored(visit);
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
