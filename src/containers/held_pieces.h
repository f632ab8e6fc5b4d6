// Joins the pieces of a tensor that several files hold, some of them more than once.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace reshard {

struct HeldPiece {
  size_t file = 0;
  Piece piece;
};

/// Of identical boxes the first is taken and the others become its replicas. The rest must cover
/// the shape exactly once, or Malformed is thrown.
Tensor join_pieces(DType dtype, const Dims& shape, std::vector<HeldPiece> held,
                   std::span<const std::filesystem::path> files, bool copies_must_match);

}  // namespace reshard
