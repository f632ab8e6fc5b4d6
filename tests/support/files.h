#pragma once

#include <map>
#include <string>

#include "engine/write/executor.h"

namespace reshard {

/// An empty folder that goes with all that is in it.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }
  Placer placer() const;

 private:
  fs::path path_;
};

/// Makes its folders too.
void put_file(const fs::path& path, std::string_view bytes);
std::string contents_of(const fs::path& path);

using Files = std::map<std::string, std::string>;

/// The contents of every file below `folder`, by relative path.
Files files_in(const fs::path& folder);

/// The file that the executor makes of a layout.
std::string written(const Layout& layout, const ExecutionOptions& options = {},
                    ExecutionReport* report = nullptr);
std::string written(const Tensor& tensor, const ExecutionOptions& options = {},
                    ExecutionReport* report = nullptr);

}  // namespace reshard
