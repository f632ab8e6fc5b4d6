// A DCP's .metadata: a bare pickle that says which box of which tensor lies where.
#pragma once

#include <set>

#include "base/location.h"
#include "core/state_dict.h"

namespace reshard {

/// Where an item lies in a .distcp file.
struct ItemPlace {
  uint32_t file = 0;
  bool is_zstd = false;
  int64_t offset = 0;
  int64_t size_bytes = 0;
};

struct DcpMetadata {
  struct Chunk {
    Box box;
    ItemPlace place;
  };
  /// A list of chunks, stored flat so that a chunk needs no allocation of its own.
  class Chunks {
   public:
    size_t size() const { return places_.size(); }
    Chunk operator[](size_t i) const;
    std::span<const int64_t> origin(size_t i) const {
      return std::span(boxes_).subspan(2 * i * rank_, rank_);
    }
    std::span<const int64_t> shape(size_t i) const {
      return std::span(boxes_).subspan(((2 * i) + 1) * rank_, rank_);
    }
    const ItemPlace& place(size_t i) const { return places_[i]; }

    /// Appends a chunk. All boxes in one list must have the same rank.
    void add(const Box& box, const ItemPlace& place);
    void reserve(size_t count, size_t rank);

   private:
    size_t rank_ = 0;
    Dims boxes_;
    std::vector<ItemPlace> places_;
  };
  struct Entry {
    std::string key;
    KeyPath path;
    /// Unset for a Python value that is no tensor. Such a value has one chunk.
    std::optional<DType> dtype;
    Dims shape;
    /// The chunks that have elements.
    Chunks chunks;
  };
  struct File {
    std::string name;
    int64_t least_bytes = 0;
  };

  std::vector<Entry> entries;
  std::vector<File> files;
  std::set<std::string> globals;
};

/// Parses a .metadata file. With `gaps`, an entry with bad chunks is reported there and left out.
DcpMetadata read_dcp_metadata(const Location& path, std::vector<Error>* gaps = nullptr);

/// Writes only the fields and class names that torch 2.0 knows. Every later version accepts them.
std::string pickle_dcp_metadata(const DcpMetadata& metadata);

}  // namespace reshard
