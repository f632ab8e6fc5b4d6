// Keeps a job's most recently used input files open, and closes the others. A run can have more
// rank files than a process may open at once.
#pragma once

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_map>

#include "reshard/store.h"

namespace reshard {

/// How many files this process may have open at once.
int64_t open_file_limit();

/// A cache of open files, keyed by the address of their owners. Many threads may use it at once.
class OpenFiles {
 public:
  using Handle = std::shared_ptr<const Store::File>;

  /// The owner's file, or null if it is not open.
  Handle find(const void* owner);
  void add(const void* owner, Handle file);
  void forget(const void* owner);
  /// Empties the cache. A file that is being read stays open until its reader is gone.
  void close_all();

 private:
  using List = std::list<std::pair<const void*, Handle>>;

  const int64_t capacity_ = std::min<int64_t>(open_file_limit() / 4, 4096);
  std::mutex mutex_;
  /// The most recently used file comes first.
  List recent_;
  std::unordered_map<const void*, List::iterator> places_;
};

}  // namespace reshard
