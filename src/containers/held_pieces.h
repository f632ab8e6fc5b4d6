// Joins the pieces of a tensor that several files hold, some of them more than once.
#pragma once

#include "base/location.h"
#include "core/tensor.h"

namespace reshard {

/// Whether each rank may rightly have its own values of a tensor that all ranks save whole. That
/// holds for counters, RNG state and running statistics. Any other tensor that differs could be a
/// parameter that was cut, and taking one rank's would then lose the rest.
bool may_differ_by_rank(std::string_view name, DType dtype, const Dims& shape);

/// A piece, and the index of the file that holds it.
struct HeldPiece {
  size_t file = 0;
  Piece piece;
};

/// Joins pieces into one tensor. Of pieces with the same box, the first is used and the others
/// become its replicas. Throws Malformed unless the distinct boxes cover `shape` exactly once.
Tensor join_pieces(DType dtype, const Dims& shape, std::vector<HeldPiece> held,
                   std::span<const Location> files, bool copies_must_match);

}  // namespace reshard
