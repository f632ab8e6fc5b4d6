// A DCP's .metadata: a bare pickle that says which box of which tensor lies where.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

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
  struct Entry {
    std::string key;
    KeyPath path;
    /// Unset for any other Python value, which has one chunk.
    std::optional<DType> dtype;
    Dims shape;
    /// Without the empty ones.
    std::vector<Chunk> chunks;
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
DcpMetadata read_dcp_metadata(const std::filesystem::path& path,
                              std::vector<Error>* gaps = nullptr);

}  // namespace reshard
