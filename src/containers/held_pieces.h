// Joins the pieces of a tensor that several files hold, some of them more than once.
#pragma once

#include <span>
#include <vector>

#include "base/location.h"
#include "core/tensor.h"

namespace reshard {
/// Whether each rank may rightly have its own values of a tensor that all ranks save whole. That
/// holds for counters, RNG state and running statistics. Any other tensor that differs could be a
/// parameter that was cut, and taking one rank's would then lose the rest.
bool may_differ_by_rank(std::string_view name, DType dtype, const Dims& shape);

struct HeldPiece {
  size_t file = 0;
  Piece piece;
};

/// Of identical boxes the first is taken and the others become its replicas. The rest must cover
/// the shape exactly once, or Malformed is thrown.
Tensor join_pieces(DType dtype, const Dims& shape, std::vector<HeldPiece> held,
                   std::span<const Location> files, bool copies_must_match);

}  // namespace reshard
