// A DCP's .metadata: a bare pickle that says which box of which tensor lies where.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/location.h"
#include "core/state_dict.h"

namespace reshard {

/// Where an item lies in a .distcp file.
struct ItemPlace {
  size_t file = 0;
  int64_t offset = 0;
  int64_t size_bytes = 0;
  bool is_zstd = false;
};

struct DcpMetadata {
  struct Chunk {
    Box box;
    ItemPlace place;
  };
  /// A list of chunks that takes no allocation for each.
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

    /// All must have the same rank.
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
    /// Unset for any other Python value, which has one chunk.
    std::optional<DType> dtype;
    Dims shape;
    /// Without the empty ones.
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

/// With `gaps`, an entry whose chunks are wrong is reported there and left out.
DcpMetadata read_dcp_metadata(const Location& path, std::vector<Error>* gaps = nullptr);

}  // namespace reshard
