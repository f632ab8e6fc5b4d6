// Several projections as one tensor, whose rows are `groups` blocks with a stretch of each.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

struct Fusion {
  struct Member {
    std::string module;
    /// Its rows in proportion to the others'.
    int64_t share = 1;
  };

  /// The last part of the fused module's name.
  std::string module;
  std::vector<Member> members;
  int64_t groups = 1;

  /// Both throw Malformed for shapes that do not fit.
  void take_apart(std::vector<Parameter>& parameters) const;
  void put_together(std::vector<Parameter>& parameters) const;
};

/// Views the rows as the `axes`, and puts those in another order.
Parameter with_rows_permuted(const Parameter& parameter, Dims axes, std::vector<size_t> order);

}  // namespace reshard
