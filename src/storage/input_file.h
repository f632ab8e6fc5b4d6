// Reads input files, and notices when they are missing or change.
#pragma once

#include <future>

#include "core/source.h"
#include "storage/files.h"

namespace reshard {

/// The size of a request to a remote store. No ReadAhead is larger.
inline constexpr int64_t kRequestBytes = int64_t{8} << 20;

/// Opens a file as a source, and refuses a Git LFS pointer. The source holds no descriptor of its
/// own, since a run can have more rank files than a process may open.
SourcePtr open_file(const Location& path, int64_t max_bytes = INT64_MAX);

/// Reads all of a small file. Throws if it has more than `max_bytes`.
std::string read_file(const Location& path, int64_t max_bytes);
/// Reads all of a file that may be large into `buffer`, which saves a copy.
std::string_view read_file(const Location& path, int64_t max_bytes, Buffer& buffer);

/// `folder / name` for a name that came from a file. Refuses one that leaves the folder.
Location path_inside(const Location& folder, std::string_view name, std::string_view named_by);

/// Throws one error that lists all of `files` that are missing. `needed_by` says who wants them.
void require_files(std::span<const Location> files, std::string_view needed_by);

/// The stamps of many files, fetched in parallel. A path that is no file gets a blank stamp.
std::vector<FileStamp> stamps_of(std::span<const Location> files);

void require_unchanged(const Location& file, const FileStamp& before, const FileStamp& now);

/// Detects input files that change during a job. A run that saves into the same folder again would
/// otherwise give a mixture of two steps.
class InputWatch {
 public:
  /// Records the files' stamps. Files that are already open are checked again at their next read.
  void add(std::span<const Location> files);
  void require_unchanged() const;

 private:
  std::vector<Location> files_;
  std::vector<FileStamp> stamps_;
};

/// Reads an extent of a file from its store, whatever is in memory.
void fetch(const Extent& extent, Bytes into);

/// Serves all reads within `extent` from `memory`, for as long as it lives.
class ReadAhead {
 public:
  /// Fills the memory now.
  ReadAhead(const Extent& extent, Bytes memory);
  /// Leaves that to another thread. Reads wait for `filled`, and throw what it throws.
  ReadAhead(const Extent& extent, Bytes memory, std::shared_future<void> filled);
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  ~ReadAhead();

  /// Fills the front of `into` as far as the extent reaches. Returns the number of bytes.
  int64_t copy(int64_t offset, Bytes into) const;

 private:
  const Source* file_ = nullptr;
  int64_t offset_;
  Bytes memory_;
  std::shared_future<void> filled_;
};

}  // namespace reshard
