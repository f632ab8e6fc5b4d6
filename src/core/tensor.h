// A dtype, a shape and a recipe for the elements. It holds no data, never changes and is cheap to
// copy. Numbers that may come from a file are checked here, and bad ones throw Malformed.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "core/run.h"

namespace reshard {

struct Piece;
struct Replica;

/// Works out `count` elements of a result from the same elements of each operand. All of them are
/// packed, and none has to be aligned. It must be a pure function of each position's elements.
using Kernel =
    std::function<void(std::span<const char* const> operands, char* result, int64_t count)>;

class Tensor {
 public:
  explicit Tensor(std::shared_ptr<const Recipe> recipe) : recipe_(std::move(recipe)) {}

  /// Element `i` is at byte `offset_bytes + dot(i, strides) × width` of `source`.
  static Tensor stored(SourcePtr source, DType dtype, Dims shape, int64_t offset_bytes,
                       const Dims& strides);
  /// Stored in row-major order.
  static Tensor dense(SourcePtr source, DType dtype, Dims shape, int64_t offset_bytes = 0);
  /// All of a source, as bytes.
  static Tensor bytes_of(SourcePtr source);
  /// The stored elements of a run, after its casts.
  static Tensor of_run(const Run& run);
  static Tensor literal(DType dtype, Dims shape, std::string bytes);
  static Tensor zeros(DType dtype, Dims shape);
  /// Pieces that cover `shape` exactly once. Empty pieces are ignored.
  static Tensor mosaic(DType dtype, Dims shape, std::vector<Piece> pieces);
  static Tensor concatenate(std::span<const Tensor> parts, size_t axis);
  /// Calls `open` when the elements are first needed, for items whose headers cost a read. If
  /// `item` says where it will read, many can be opened in the order of the disk.
  static Tensor deferred(DType dtype, Dims shape, std::function<Tensor()> open, Extent item = {});
  /// Each element is what `kernel` makes of the operands' elements in the same place. The operands
  /// must have one shape.
  static Tensor computed(DType dtype, std::vector<Tensor> operands, Kernel kernel);
  /// Can be listed and left out, but asking for its elements throws `problem`.
  static Tensor unreadable(DType dtype, Dims shape, Error problem);

  DType dtype() const;
  const Dims& shape() const;
  size_t rank() const { return shape().size(); }
  int64_t numel() const { return numel_of(shape()); }
  int64_t size_bytes() const { return numel() * width_of(dtype()); }
  /// "bfloat16[4, 8]".
  std::string describe() const;
  bool has_type_of(const Tensor& other) const {
    return dtype() == other.dtype() && shape() == other.shape();
  }

  Tensor slice(const Box& box) const;
  Tensor narrow(size_t axis, int64_t begin, int64_t length) const;
  /// `count` positions along `axis`, `step` apart from `begin` on.
  Tensor stepped(size_t axis, int64_t begin, int64_t count, int64_t step) const;
  Tensor reshape(Dims shape) const;
  Tensor flatten() const { return reshape({numel()}); }
  /// Axis `i` of the result is axis `order[i]` of this.
  Tensor permute(std::vector<size_t> order) const;
  /// Between floating types, rounding as PyTorch does.
  Tensor cast(DType dtype) const;
  /// The same, but reading a finite value that the type cannot hold is an error about `name`.
  Tensor checked_cast(DType dtype, std::string name) const;
  Tensor negated() const;
  Tensor conjugated() const;
  /// The same elements under an identity of their own, so that they are saved apart.
  Tensor untied() const;
  /// The same elements; a job that writes any of them first compares the copies.
  Tensor with_replicas(std::vector<Replica> replicas) const;

  /// Reports the runs that fill `box`, each element exactly once.
  void visit_runs(const Box& box, const Placement& placement, const RunVisitor& visit) const;
  /// The same for elements `begin` to `end` in row-major order, packed from `target_offset` on.
  void visit_range(int64_t begin, int64_t end, int64_t target_offset,
                   const RunVisitor& visit) const;
  void visit_all(const RunVisitor& visit) const { visit_range(0, numel(), 0, visit); }
  /// The runs of stored bytes that its elements come from. Only their sources mean anything.
  void visit_all_stored(const std::function<void(const Run&)>& visit) const;

  /// Why this tensor cannot be read, or null.
  const Error* problem() const;
  const Recipe& recipe() const { return *recipe_; }
  /// Equal for copies of one Tensor, which is how tied weights are told.
  const void* identity() const { return recipe_.get(); }

 private:
  std::shared_ptr<const Recipe> recipe_;
};

struct Piece {
  Dims origin;
  Tensor tensor;

  Box box() const { return {origin, tensor.shape()}; }
};

/// How the elements of a computed tensor are made.
struct Computation {
  DType dtype;
  std::vector<Tensor> operands;
  Kernel kernel;
};

/// Reports the stored bytes behind a run. That is the run itself, unless it is computed.
void visit_stored(const Run& run, const std::function<void(const Run&)>& visit);
/// A second stored copy of some elements.
struct Replica {
  Tensor kept;
  Tensor copy;
  std::string kept_in;
  std::string copy_in;
  /// False where ranks may rightly differ, as buffers do.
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

  /// `box` is not empty and lies within the shape.
  virtual void visit_runs(const Box& box, const Placement& placement,
                          const RunVisitor& visit) const = 0;
  virtual std::span<const Tensor> inputs() const { return {}; }
  virtual std::span<const Replica> replicas() const { return {}; }
  /// Whether it has any, or is made from a tensor that has.
  bool involves_replicas() const { return involves_replicas_; }
  const Error* problem() const { return problem_; }
  /// Does now what was deferred.
  virtual void open() const {}
  /// If it is a slice of its one input, where that starts.
  virtual const Dims* slice_origin() const { return nullptr; }

 protected:
  /// For the constructor to call with its inputs. A mosaic of a thousand pieces may have a thousand
  /// slices, so nothing asks its inputs twice.
  void inherit_from(std::span<const Tensor> inputs);
  void set_problem(const Error& problem) { problem_ = &problem; }
  void set_involves_replicas() { involves_replicas_ = true; }

 private:
  DType dtype_;
  bool involves_replicas_ = false;
  Dims shape_;
  const Error* problem_ = nullptr;
};

}  // namespace reshard
