#pragma once

#include <span>
#include <string>

#include "base/buffer.h"
#include "storage/files.h"

namespace reshard {

/// A file as a source. It holds no descriptor of its own, since a run can have more rank files
/// than a process may open. Refuses a Git LFS pointer.
SourcePtr open_file(const fs::path& path);

/// All of a small file.
std::string read_file(const fs::path& path, int64_t max_bytes);
/// The same for one that may be large.
std::string_view read_file(const fs::path& path, int64_t max_bytes, Buffer& buffer);

/// The same as UTF-8, also if it is UTF-16 with a byte-order mark, as PowerShell writes.
std::string read_text_file(const fs::path& path, int64_t max_bytes);

/// `folder / name` for a name that came from a file. Refuses one that leaves the folder.
fs::path path_inside(const fs::path& folder, std::string_view name, std::string_view named_by);

/// Throws one error that lists all of `files` that are missing. `needed_by` says who wants them.
void require_files(std::span<const fs::path> files, std::string_view needed_by);

/// What is no file gets a blank stamp.
std::vector<FileStamp> stamps_of(std::span<const fs::path> files);

void require_unchanged(const fs::path& file, const FileStamp& before, const FileStamp& now);

/// A run that saves into the same folder again would otherwise give a mixture of two steps.
class InputWatch {
 public:
  /// Files that are already open are examined again at their next read.
  void add(std::span<const fs::path> files);
  void require_unchanged() const;

 private:
  std::vector<fs::path> files_;
  std::vector<FileStamp> stamps_;
};

/// While it lives, this thread's reads within `extent` are served from one read into `memory`.
class ReadAhead {
 public:
  ReadAhead(const Extent& extent, Bytes memory);
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  ~ReadAhead();

  /// False if the bytes are not held.
  bool copy(const Source& file, int64_t offset, Bytes into) const;

 private:
  Extent extent_;
  Bytes memory_;
  const ReadAhead* outer_;
};

/// Closes the inputs that no reader is using.
void close_idle_files();

}  // namespace reshard
