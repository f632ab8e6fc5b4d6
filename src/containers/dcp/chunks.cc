#include "containers/dcp/chunks.h"

#include <algorithm>

namespace reshard {
namespace {

/// As FSDP cuts it. There is then no gap and no copy to be found.
bool is_rows_in_order(const DcpMetadata::Entry& entry) {
  if (entry.shape.empty()) return false;
  int64_t next_row = 0;
  for (size_t i = 0; i < entry.chunks.size(); ++i) {
    const std::span<const int64_t> shape = entry.chunks.shape(i);
    if (entry.chunks.origin(i)[0] != next_row ||
        !std::ranges::equal(shape.subspan(1), std::span(entry.shape).subspan(1)))
      return false;
    next_row += shape[0];
  }
  return next_row == entry.shape[0];
}

}  // namespace

Tensor DcpChunks::tensor_of(const DcpMetadata::Entry& entry) const {
  const auto make = [self = shared_from_this(), &entry] {
    return self->join(entry, self->pieces_of(entry));
  };
  return entry.chunks.size() > 1 && is_rows_in_order(entry)
             ? Tensor::deferred(*entry.dtype, entry.shape, make)
             : make();
}

Leaf DcpChunks::value_of(const DcpMetadata::Entry& entry) const {
  const ItemPlace& place = entry.chunks.place(0);
  return {entry.path, [file = files_[place.file], key = entry.key, place] {
            return file->load_value(key, place);
          }};
}

std::vector<HeldPiece> DcpChunks::pieces_of(const DcpMetadata::Entry& entry) const {
  std::vector<HeldPiece> pieces;
  pieces.reserve(entry.chunks.size());
  for (size_t i = 0; i < entry.chunks.size(); ++i) {
    auto [box, place] = entry.chunks[i];
    const auto open = [self = shared_from_this(), &entry, i] {
      return self->files_[entry.chunks.place(i).file]->open_chunk(entry.key, *entry.dtype,
                                                                  entry.chunks[i]);
    };
    Tensor tensor = is_there(place) ? Tensor::deferred(*entry.dtype, std::move(box.shape), open,
                                                       files_[place.file]->extent_of(place))
                                    : Tensor::zeros(*entry.dtype, std::move(box.shape));
    pieces.push_back({place.file, {std::move(box.origin), std::move(tensor)}});
  }
  return pieces;
}

Tensor DcpChunks::join(const DcpMetadata::Entry& entry, std::vector<HeldPiece> pieces) const {
  // A whole tensor on every rank may be a buffer, which each rank updates in its own way.
  const bool may_be_buffer = may_differ_by_rank(entry.key, *entry.dtype, entry.shape) &&
                             !pieces.empty() && pieces[0].piece.tensor.shape() == entry.shape;
  return join_pieces(*entry.dtype, entry.shape, std::move(pieces), paths_, !may_be_buffer);
}

}  // namespace reshard
