// A tensor's answer to "which stored bytes fill this box, and where do they go?"
#pragma once

#include "core/box.h"
#include "core/dtype.h"
#include "core/source.h"

namespace reshard {

/// Something done to each element on its way from the source.
struct Step {
  enum class Kind : uint8_t { kCast, kNegate, kConjugate };
  Kind kind;
  DType from;
  DType to;
  /// Set for a cast that must not overflow. It is the name by which the user knows the tensor.
  const std::string* checked_name = nullptr;
};

class Recipe;

/// A deferred tensor whose header has not been read yet, and where that header lies.
struct Unopened {
  Extent item;
  const Recipe* recipe = nullptr;
  /// How much of it is wanted. It is zero if the header is needed before the data are due.
  int64_t wanted_bytes = 0;
};

/// Where the elements of a box go: element `i` of the box lands at `offset + dot(i, strides)`,
/// in bytes, after `steps`.
struct Placement {
  int64_t offset = 0;
  Dims strides;
  std::vector<Step> steps;
  /// If set, a deferred tensor that is still closed is added to this list, and gives no runs.
  std::vector<Unopened>* unopened = nullptr;
};

/// Where a row-major range of elements goes: its element `i` lands at `offset + i × stride`. The
/// other fields are those of Placement.
struct RangePlacement {
  int64_t offset = 0;
  int64_t stride = 0;
  std::span<const Step> steps;
  std::vector<Unopened>* unopened = nullptr;

  /// The same places as those of a box with one axis.
  static RangePlacement of(const Placement& placement) {
    return {placement.offset, placement.strides[0], placement.steps, placement.unopened};
  }
  /// The places from element `count` on.
  RangePlacement after(int64_t count) const {
    return {offset + (count * stride), stride, steps, unopened};
  }
};

/// A strided copy from one source to a target. All offsets and strides are in bytes.
struct Run {
  struct Axis {
    int64_t count;
    int64_t source_stride;
    int64_t target_stride;
  };

  const Source* source = nullptr;
  DType stored_dtype = DType::kUInt8;
  int64_t source_offset = 0;
  int64_t target_offset = 0;
  std::vector<Axis> axes;
  std::vector<Step> steps;

  int64_t source_width() const { return width_of(stored_dtype); }
  int64_t target_width() const { return width_of(steps.empty() ? stored_dtype : steps.back().to); }
  int64_t numel() const;
  /// The offset in the source just past the last byte that is read.
  int64_t source_end() const;

  /// Orders the axes by falling `stride`, drops those of one element and fuses neighbours that
  /// advance together. At least one axis remains.
  void simplify(int64_t Axis::* stride);
};

using RunVisitor = std::function<void(Run)>;

}  // namespace reshard
