// The output of a job in a store that cannot rename, from its mark until its commit.
#pragma once

#include "storage/files.h"

namespace reshard {

/// Its destructor removes the job's files and then its mark, unless it was committed or is kept.
class Upload {
 public:
  /// With `is_kept`, a failure leaves the files for a job that resumes.
  Upload(Location mark, bool is_kept) : mark_(std::move(mark)), is_kept_(is_kept) {}
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  ~Upload();

  /// Call this just before a file appears. Throws if another job has taken the output over.
  void add(const Location& file);
  /// Removes those of `files` that this job has made, even if the others are kept. It never throws.
  void withdraw(std::span<const Location> files) const;
  /// Removes the mark, after which readers take the output for whole.
  void commit();

 private:
  Location mark_;
  bool is_kept_;
  std::mutex mutex_;
  std::vector<Location> files_;
};

/// Removes files, many at a time. Indexes go first, so that the rest never looks whole.
void remove_files(std::vector<Location> files);

}  // namespace reshard
