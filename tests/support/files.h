#pragma once

#include <map>

#include "engine/write/executor.h"
#include "storage/files.h"
#include "storage/local_store.h"
#include "support/memory_store.h"

namespace reshard {

/// An empty folder in a store of its own, in memory.
class ScratchFolder {
 public:
  explicit ScratchFolder(JobSettings settings = {}, Store::Abilities abilities = {});

  const Location& path() const { return path_; }
  Location operator/(const Path& name) const { return path_ / name; }
  Context& context() const { return path_.context(); }
  MemoryStore& store() const { return static_cast<MemoryStore&>(path_.store()); }

  /// Writes a plan's files into it.
  ExecutionReport execute(const Plan& plan, const ExecutionOptions& options = {}) const;

 private:
  Location path_;
};

/// These take paths in a ScratchFolder. `put_file` makes the file's folders too.
void put_file(const Location& path, std::string_view bytes);
std::string contents_of(const Location& path);

using Files = std::map<std::string, std::string>;

/// The contents of every file below `folder`, by relative path.
Files files_in(const Location& folder);

/// What the tests vary about a run of the executor.
struct WriteSettings {
  int threads = 0;
  bool checksums = true;
  bool first_replica = false;
  bool read_back = false;
  int64_t window_bytes = 0;
  Store::Abilities abilities;
};

/// The file that the executor makes of a layout.
std::string written(const Layout& layout, const WriteSettings& settings = {},
                    ExecutionReport* report = nullptr);
std::string written(const Tensor& tensor, const WriteSettings& settings = {},
                    ExecutionReport* report = nullptr);

}  // namespace reshard
