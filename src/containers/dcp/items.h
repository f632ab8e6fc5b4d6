// The items of a .distcp file. Each is a whole torch.save zip, perhaps inside a zstd frame, or an
// entry of one safetensors file that ends the .distcp.
#pragma once

#include <map>
#include <mutex>

#include "containers/dcp/metadata.h"
#include "containers/safetensors.h"

namespace reshard {

/// In the metadata of a safetensors file of chunks: where each lies in its tensor.
inline constexpr const char* kShardingInfoKey = "DCP_SHARDING_INFO";

/// The chunks in such a file, by name.
std::vector<std::pair<std::string, Piece>> read_safetensors_chunks(const SourcePtr& source);

/// Safe to use from many threads.
class DistcpFile {
 public:
  explicit DistcpFile(SourcePtr file) : file_(std::move(file)) {}

  bool holds(const ItemPlace& place) const {
    return place.offset + place.size_bytes <= file_->size_bytes();
  }
  Extent extent_of(const ItemPlace& place) const {
    return {file_.get(), place.offset, place.offset + place.size_bytes};
  }
  /// Checks that the item is what the metadata say.
  Tensor open_chunk(const std::string& key, DType dtype, const DcpMetadata::Chunk& chunk);
  Document load_value(const std::string& key, const ItemPlace& place) const;

 private:
  SourcePtr item(const std::string& key, const ItemPlace& place) const;
  Tensor safetensors_chunk(const std::string& key, const DcpMetadata::Chunk& chunk);

  SourcePtr file_;
  std::mutex mutex_;
  std::map<std::string, Piece> safetensors_chunks_;
};

}  // namespace reshard
