// Opens torch.save files. The result is the pickle's tree, in which each persistent id has become
// a Storage that knows where its bytes are.
//
//   zip:     <folder>/data.pkl, <folder>/byteorder, <folder>/data/<key> for each storage
//   legacy:  five pickles (magic, version, system, the tree, the keys), then for each key the
//            number of elements (8 bytes) and the elements
#pragma once

#include <map>

#include "core/value.h"

namespace reshard {

/// Whether `head`, a file's first 32 bytes or more, starts a zip or a legacy torch.save file.
bool starts_like_torch_save(std::string_view head);

Document load_torch(const SourcePtr& source);

/// The storages that a pickle refers to. Each needs `attach` before a tensor can view it.
class StorageTable {
 public:
  struct Entry {
    Value storage;
    int64_t width = 1;
    int64_t size_bytes = 0;
    bool is_readable = true;
  };

  explicit StorageTable(Arena& arena) : arena_(arena) {}

  /// The persistent loader: `id` is ("storage", class, key, device, number of elements).
  Value operator()(Value id);

  const std::map<std::string, Entry, std::less<>>& by_key() const { return entries_; }
  static void attach(const Entry& entry, SourcePtr source);

 private:
  Arena& arena_;
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace reshard
