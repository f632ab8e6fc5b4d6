#include "containers/held_pieces.h"

#include <algorithm>

#include "base/text.h"

namespace reshard {

bool may_differ_by_rank(std::string_view name, DType dtype, const Dims& shape) {
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  if (leaf == "step" || contains(leaf, "weight") || leaf == "bias") return false;
  return leaf.starts_with("running_") || (shape.size() < 2 && !is_floating(dtype)) || shape.empty();
}

Tensor join_pieces(DType dtype, const Dims& shape, std::vector<HeldPiece> held,
                   std::span<const Location> files, bool copies_must_match) {
  const auto place_of = [](const HeldPiece& one) {
    return std::tie(one.piece.origin, one.piece.tensor.shape());
  };
  std::erase_if(held, [](const HeldPiece& one) { return one.piece.tensor.numel() == 0; });
  std::ranges::stable_sort(held, {}, place_of);

  std::vector<Piece> pieces;
  for (auto first = held.begin(); first != held.end();) {
    std::vector<Replica> replicas;
    auto next = std::next(first);
    for (; next != held.end() && place_of(*next) == place_of(*first); ++next) {
      replicas.push_back({first->piece.tensor, next->piece.tensor, files[first->file].string(),
                          files[next->file].string(), copies_must_match});
    }
    pieces.push_back(
        {std::move(first->piece.origin), first->piece.tensor.with_replicas(std::move(replicas))});
    first = next;
  }
  return Tensor::from_pieces(dtype, shape, std::move(pieces));
}

}  // namespace reshard
