// Looks at elements in memory: how two blocks differ, and what is not finite in one.
#pragma once

#include <optional>
#include <string_view>

#include "core/dtype.h"
#include "reshard/options.h"

namespace reshard {

struct Elements {
  DType dtype = DType::kUInt8;
  std::string_view bytes;

  int64_t count() const { return std::ssize(bytes) / width_of(dtype); }
};

/// Whether its elements are real numbers.
bool is_real(DType dtype);

/// Requires a real dtype.
void to_numbers(Elements elements, double* numbers);

struct Difference {
  /// The elements that differ.
  int64_t count = 0;
  /// Of those, the first one with the largest error. That is infinite if one side is NaN.
  int64_t position = 0;
  double error = 0;
  double left = 0;
  double right = 0;
  /// The largest error among the elements that were close enough.
  double tolerated_error = 0;

  /// Gives the same result in any order.
  void add(const Difference& other);
};

/// Without a tolerance, elements of one dtype must have the same bits. Two dtypes must be real.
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

/// The two parts of a complex number count apart.
NonFinite count_non_finite(Elements elements);

}  // namespace reshard
