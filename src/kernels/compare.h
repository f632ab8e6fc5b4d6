// Looks at elements in memory: how two blocks differ, and what is not finite in one.
#pragma once

#include "core/dtype.h"
#include "reshard/options.h"

namespace reshard {

/// Packed elements in memory.
struct Elements {
  DType dtype = DType::kUInt8;
  std::string_view bytes;

  int64_t count() const { return std::ssize(bytes) / width_of(dtype); }
};

/// Whether a dtype holds real numbers: floats, integers or booleans.
bool is_real(DType dtype);

/// Converts elements of a real dtype to doubles.
void to_numbers(Elements elements, double* numbers);

struct Difference {
  /// How many elements differ.
  int64_t count = 0;
  /// The first differing element with the largest error, which is infinite if one side is NaN.
  int64_t position = 0;
  double error = 0;
  double left = 0;
  double right = 0;
  /// The largest error among the elements that were close enough.
  double tolerated_error = 0;

  /// Merges the result for another block. The order of merging does not matter.
  void add(const Difference& other);
};

/// Compares two blocks that start at `first_position` in their tensors. Without a tolerance,
/// elements of one dtype must have the same bits. If the dtypes differ, both must be real.
Difference compare(Elements left, Elements right, int64_t first_position,
                   const std::optional<Tolerance>& tolerance = {});

/// Compares `narrow` with what `wide` rounds to. Both are floating. A float32 that lies halfway
/// between two bfloat16 values may also go away from zero, as Transformer Engine rounds it.
Difference compare_rounded(Elements wide, Elements narrow, int64_t first_position);

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;

  bool any() const { return nans + infinities > 0; }
  void add(const NonFinite& other) {
    nans += other.nans;
    infinities += other.infinities;
  }
};

/// Counts NaNs and infinities. The two parts of a complex number are counted separately.
NonFinite count_non_finite(Elements elements);

}  // namespace reshard
