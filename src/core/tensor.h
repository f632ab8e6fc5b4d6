// A lazy tensor: a dtype, a shape and a recipe for the elements. It holds no data, never changes
// and is cheap to copy. Numbers that may come from a file are checked; bad ones throw Malformed.
#pragma once

#include "base/error.h"
#include "core/run.h"

namespace reshard {

class Operands;
struct Piece;
class PieceTable;
struct Replica;

/// Works out `count` elements of a result from the same elements of each operand. All of them are
/// packed and aligned. It must be a pure function of each position's elements.
using Kernel =
    std::function<void(std::span<const char* const> operands, char* result, int64_t count)>;

/// Works out the row-major elements `begin` to `end` of a result, from any elements of its
/// operands. An element's bits must not depend on the range that it is asked for in.
using Formula = std::function<void(Operands& from, int64_t begin, int64_t end, void* result)>;

class Tensor {
 public:
  explicit Tensor(std::shared_ptr<const Recipe> recipe) : recipe_(std::move(recipe)) {}

  /// A stored tensor whose element `i` is at byte `offset_bytes + dot(i, strides) × width`.
  static Tensor stored(SourcePtr source, DType dtype, Dims shape, int64_t offset_bytes,
                       const Dims& strides);
  /// A tensor that is stored in row-major order.
  static Tensor dense(SourcePtr source, DType dtype, Dims shape, int64_t offset_bytes = 0);
  /// All of a source, as bytes.
  static Tensor bytes_of(SourcePtr source);
  /// The stored elements of a run, after its casts.
  static Tensor of_run(const Run& run);
  static Tensor literal(DType dtype, Dims shape, std::string bytes);
  static Tensor zeros(DType dtype, Dims shape);
  /// Assembles a tensor from pieces that cover `shape` exactly once. Empty pieces are ignored.
  static Tensor from_pieces(DType dtype, Dims shape, std::vector<Piece> pieces);
  /// The same for pieces that have no Tensor of their own. Requires a rank above zero.
  static Tensor from_table(DType dtype, Dims shape, std::unique_ptr<const PieceTable> pieces);
  static Tensor concatenate(std::span<const Tensor> parts, size_t axis);
  /// A tensor that calls `open` when its elements are first needed, for a header that costs a read.
  /// If `item` says where `open` will read, many such tensors can be opened in disk order.
  static Tensor deferred(DType dtype, Dims shape, std::function<Tensor()> open, Extent item = {});
  /// Each element is what `kernel` makes of the operands' elements in the same place. The operands
  /// must have one shape.
  static Tensor computed(DType dtype, std::vector<Tensor> operands, Kernel kernel);
  /// The same for a result whose elements need more, or other, elements of the operands.
  /// `cached_bytes` is the most that one call of the formula takes from `Operands::cached`.
  static Tensor computed(DType dtype, Dims shape, std::vector<Tensor> operands, Formula formula,
                         int64_t cached_bytes = 0);
  /// A tensor that can be listed and left out, but throws `problem` when its elements are needed.
  static Tensor unreadable(DType dtype, Dims shape, Error problem);

  DType dtype() const;
  const Dims& shape() const;
  size_t rank() const { return shape().size(); }
  int64_t numel() const { return numel_of(shape()); }
  int64_t size_bytes() const { return numel() * width_of(dtype()); }
  /// Formats the dtype and the shape as "bfloat16[4, 8]".
  std::string describe() const;
  bool has_type_of(const Tensor& other) const {
    return dtype() == other.dtype() && shape() == other.shape();
  }

  Tensor slice(const Box& box) const;
  Tensor narrow(size_t axis, int64_t begin, int64_t length) const;
  /// Takes `count` positions along `axis`, `step` apart from `begin` on.
  Tensor stepped(size_t axis, int64_t begin, int64_t count, int64_t step) const;
  Tensor reshape(Dims shape) const;
  Tensor flatten() const { return reshape({numel()}); }
  /// Axis `i` of the result is axis `order[i]` of this.
  Tensor permute(std::vector<size_t> order) const;
  /// Casts between floating types, rounding as PyTorch does.
  Tensor cast(DType dtype) const;
  /// Like `cast`, but reading a finite value that `dtype` cannot hold is an error about `name`.
  Tensor checked_cast(DType dtype, std::string name) const;
  /// Like `checked_cast`, for a result of arithmetic. `unrounded` gives that result back, so that
  /// further arithmetic, or another cast, does not round a second time.
  Tensor rounded(DType dtype, std::string name) const;
  const Tensor& unrounded() const;
  Tensor negated() const;
  Tensor conjugated() const;
  /// A copy with an identity of its own, so that writers do not tie it to this tensor.
  Tensor untied() const;
  /// A copy that carries replicas. A job compares those before it writes any of the elements.
  Tensor with_replicas(std::vector<Replica> replicas) const;

  /// Reports the runs that fill `box`, each element exactly once.
  void visit_runs(const Box& box, const Placement& placement, const RunVisitor& visit) const;
  /// Reports the runs for the row-major elements `begin` to `end`, packed from `target_offset` on.
  /// If `unopened` is given, deferred tensors that are still closed go there, and give no runs.
  void visit_range(int64_t begin, int64_t end, int64_t target_offset, const RunVisitor& visit,
                   std::vector<Unopened>* unopened = nullptr) const;
  void visit_all(const RunVisitor& visit) const { visit_range(0, numel(), 0, visit); }
  /// Reports the stored runs behind all elements, even computed ones. Ignore the runs' targets.
  void visit_all_stored(const std::function<void(const Run&)>& visit) const;

  /// Why this tensor cannot be read, or null.
  const Error* problem() const;
  const Recipe& recipe() const { return *recipe_; }
  /// An address that all copies of one Tensor share. Tied weights are recognized by it.
  const void* identity() const { return recipe_.get(); }

 private:
  std::shared_ptr<const Recipe> recipe_;
};

/// A tensor, and the index at which it starts within a larger one.
struct Piece {
  Dims origin;
  Tensor tensor;

  Box box() const { return {origin, tensor.shape()}; }
};

/// The pieces of one tensor, in any form. None is empty, and all lie within the tensor's shape.
class PieceTable {
 public:
  virtual ~PieceTable() = default;

  virtual size_t size() const = 0;
  virtual std::span<const int64_t> origin(size_t piece) const = 0;
  virtual std::span<const int64_t> shape(size_t piece) const = 0;
  /// Reports the runs that fill a box of one piece.
  virtual void visit_runs(size_t piece, const Box& box, const Placement& placement,
                          const RunVisitor& visit) const = 0;
  virtual std::span<const Tensor> tensors() const { return {}; }
};

/// Reports the stored bytes behind a run. That is the run itself, unless it is computed.
void visit_stored(const Run& run, const std::function<void(const Run&)>& visit);

/// Two stored copies of the same elements, and the names of the files that hold them.
struct Replica {
  Tensor kept;
  Tensor copy;
  std::string kept_in;
  std::string copy_in;
  /// Whether a difference is an error. It is not for buffers, which each rank updates by itself.
  bool must_match = true;
};

/// One way of making a tensor's elements.
class Recipe {
 public:
  Recipe(DType dtype, Dims shape) : dtype_(dtype), shape_(std::move(shape)) {
    checked_numel(shape_);
  }
  virtual ~Recipe() = default;

  DType dtype() const { return dtype_; }
  const Dims& shape() const { return shape_; }

  /// Reports the runs that fill `box`, which is not empty and lies within the shape.
  virtual void visit_runs(const Box& box, const Placement& placement,
                          const RunVisitor& visit) const = 0;
  /// Reports the runs for the row-major elements `begin` to `end`, of which there is at least one.
  /// A recipe overrides this if it can do so without cutting the range into boxes.
  virtual void visit_range(int64_t begin, int64_t end, const RangePlacement& placement,
                           const RunVisitor& visit) const;
  virtual std::span<const Tensor> inputs() const { return {}; }
  virtual std::span<const Replica> replicas() const { return {}; }
  /// Whether this recipe has replicas, or is made from a tensor that has.
  bool involves_replicas() const { return involves_replicas_; }
  /// Whether this recipe is deferred, or is made from a tensor that is.
  bool involves_deferred() const { return involves_deferred_; }
  const Error* problem() const { return problem_; }
  /// Opens a deferred tensor now. It does nothing for other recipes.
  virtual void open() const {}
  /// For a slice of the one input, the index at which the slice starts. Otherwise null.
  virtual const Dims* slice_origin() const { return nullptr; }
  /// For the rounded result of arithmetic, that result. Otherwise null.
  virtual const Tensor* unrounded() const { return nullptr; }

 protected:
  /// Takes over the inputs' problem and what they involve. Constructors call it, since
  /// asking on demand would visit a thousand pieces for each of a thousand slices.
  void inherit_from(std::span<const Tensor> inputs);
  void set_problem(const Error& problem) { problem_ = &problem; }
  void set_involves_replicas() { involves_replicas_ = true; }
  void set_involves_deferred() { involves_deferred_ = true; }

 private:
  DType dtype_;
  bool involves_replicas_ = false;
  bool involves_deferred_ = false;
  Dims shape_;
  const Error* problem_ = nullptr;
};

}  // namespace reshard
