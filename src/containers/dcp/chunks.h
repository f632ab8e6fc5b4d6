// Makes a DCP's tensors of their chunks, and opens none of those before it is needed.
#pragma once

#include "base/location.h"
#include "containers/dcp/items.h"
#include "containers/held_pieces.h"

namespace reshard {

/// What the tensors of one DCP share.
class DcpChunks : public std::enable_shared_from_this<DcpChunks> {
 public:
  /// `files` has one for each of `paths`, or null if that could not be opened.
  DcpChunks(std::shared_ptr<const DcpMetadata> metadata, std::vector<Location> paths,
            std::vector<std::shared_ptr<DistcpFile>> files)
      : metadata_(std::move(metadata)), paths_(std::move(paths)), files_(std::move(files)) {}

  bool is_there(const ItemPlace& place) const {
    return files_[place.file] && files_[place.file]->holds(place);
  }

  /// Throws Malformed unless the chunks cover the tensor.
  Tensor tensor_of(const DcpMetadata::Entry& entry) const;
  Leaf value_of(const DcpMetadata::Entry& entry) const;

  /// The two halves of `tensor_of`. A chunk that is not there reads as zeros.
  std::vector<HeldPiece> pieces_of(const DcpMetadata::Entry& entry) const;
  Tensor join(const DcpMetadata::Entry& entry, std::vector<HeldPiece> pieces) const;

 private:
  std::shared_ptr<const DcpMetadata> metadata_;
  std::vector<Location> paths_;
  std::vector<std::shared_ptr<DistcpFile>> files_;
};

}  // namespace reshard
