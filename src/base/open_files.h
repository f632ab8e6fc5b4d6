// The input files that a job has used last, still open. A run can have more rank files than a
// process may open at once.
#pragma once

#include <list>
#include <mutex>
#include <unordered_map>

#include "base/machine.h"
#include "reshard/store.h"

namespace reshard {

/// Each file is kept under the address of its owner. Many threads may use it at once.
class OpenFiles {
 public:
  using Handle = std::shared_ptr<const Store::File>;

  /// Null if it is not open.
  Handle find(const void* owner);
  void add(const void* owner, Handle file);
  void forget(const void* owner);
  /// A file that is being read stays open until that ends.
  void close_all();

 private:
  using List = std::list<std::pair<const void*, Handle>>;

  const int64_t capacity_ = std::min<int64_t>(open_file_limit() / 4, 4096);
  std::mutex mutex_;
  /// The latest first.
  List recent_;
  std::unordered_map<const void*, List::iterator> places_;
};

}  // namespace reshard
