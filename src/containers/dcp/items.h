// The items in a DCP's .distcp files, and the tensors that are assembled from them. An item is a
// whole torch.save zip, perhaps inside a zstd frame, or an entry of one safetensors file that ends
// the .distcp. No item is opened before it is needed.
#pragma once

#include <mutex>

#include "containers/dcp/metadata.h"
#include "containers/held_pieces.h"
#include "containers/safetensors.h"

namespace reshard {

/// The key in a safetensors file's metadata that says where each chunk lies in its tensor.
inline constexpr const char* kShardingInfoKey = "DCP_SHARDING_INFO";

/// Reads the named chunks of a safetensors file that has kShardingInfoKey.
std::vector<std::pair<std::string, Piece>> read_safetensors_chunks(const SourcePtr& source);

/// Loads any item that lies in a zstd frame, by decompressing all of it into memory.
Document load_zstd_value(const SourcePtr& frame);
/// Loads a tensor from a zstd frame, and decompresses only its headers for now. Throws Malformed.
Document load_zstd_tensor(const SourcePtr& frame);

/// One .distcp file. Many threads may use it at once.
class DistcpFile {
 public:
  explicit DistcpFile(SourcePtr file) : file_(std::move(file)) {}

  const Source& source() const { return *file_; }
  bool holds(const ItemPlace& place) const {
    return place.offset + place.size_bytes <= file_->size_bytes();
  }
  Extent extent_of(const ItemPlace& place) const {
    return {file_.get(), place.offset, place.offset + place.size_bytes};
  }
  /// Opens a tensor's chunk, and checks that it has the dtype and shape that the metadata give.
  Tensor open_chunk(const std::string& key, DType dtype, const DcpMetadata::Chunk& chunk);
  Document load_value(const std::string& key, const ItemPlace& place) const;

 private:
  SourcePtr item(const std::string& key, const ItemPlace& place) const;
  Tensor safetensors_chunk(const std::string& key, const DcpMetadata::Chunk& chunk);

  SourcePtr file_;
  std::mutex mutex_;
  std::map<std::string, Piece> safetensors_chunks_;
};

/// The metadata and the data files of one DCP. Its tensors keep it alive.
class DcpChunks : public std::enable_shared_from_this<DcpChunks> {
 public:
  /// `files[i]` is the open file for `paths[i]`, or null if that could not be opened.
  DcpChunks(std::shared_ptr<const DcpMetadata> metadata, std::vector<Location> paths,
            std::vector<std::shared_ptr<DistcpFile>> files)
      : metadata_(std::move(metadata)), paths_(std::move(paths)), files_(std::move(files)) {}

  bool is_there(const ItemPlace& place) const {
    return files_[place.file] && files_[place.file]->holds(place);
  }

  /// The whole tensor for an entry. Throws Malformed unless its chunks cover it.
  Tensor tensor_of(const DcpMetadata::Entry& entry) const;
  Leaf value_of(const DcpMetadata::Entry& entry) const;

  /// `tensor_of` in two steps, for a caller that checks the pieces. A missing chunk reads as zeros.
  std::vector<HeldPiece> pieces_of(const DcpMetadata::Entry& entry) const;
  Tensor join(const DcpMetadata::Entry& entry, std::vector<HeldPiece> pieces) const;

 private:
  std::shared_ptr<const DcpMetadata> metadata_;
  std::vector<Location> paths_;
  std::vector<std::shared_ptr<DistcpFile>> files_;
};

}  // namespace reshard
