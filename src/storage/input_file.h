#pragma once

#include <span>
#include <string>

#include "base/buffer.h"
#include "core/source.h"
#include "storage/files.h"

namespace reshard {

/// A file as a source. It holds no descriptor of its own, since a run can have more rank files
/// than a process may open. Refuses a Git LFS pointer.
SourcePtr open_file(const Location& path, int64_t max_bytes = INT64_MAX);

/// All of a small file.
std::string read_file(const Location& path, int64_t max_bytes);
/// The same for one that may be large.
std::string_view read_file(const Location& path, int64_t max_bytes, Buffer& buffer);

/// `folder / name` for a name that came from a file. Refuses one that leaves the folder.
Location path_inside(const Location& folder, std::string_view name, std::string_view named_by);

/// Throws one error that lists all of `files` that are missing. `needed_by` says who wants them.
void require_files(std::span<const Location> files, std::string_view needed_by);

/// What is no file gets a blank stamp.
std::vector<FileStamp> stamps_of(std::span<const Location> files);

void require_unchanged(const Location& file, const FileStamp& before, const FileStamp& now);

/// A run that saves into the same folder again would otherwise give a mixture of two steps.
class InputWatch {
 public:
  /// Files that are already open are examined again at their next read.
  void add(std::span<const Location> files);
  void require_unchanged() const;

 private:
  std::vector<Location> files_;
  std::vector<FileStamp> stamps_;
};

/// While it lives, all reads within `extent` are served from one read into `memory`.
class ReadAhead {
 public:
  ReadAhead(const Extent& extent, Bytes memory);
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  ~ReadAhead();

  /// False if the bytes are not held.
  bool copy(int64_t offset, Bytes into) const;

 private:
  const Source* file_ = nullptr;
  int64_t offset_;
  Bytes memory_;
};

}  // namespace reshard
