// The schedule for a job with a remote store, or with one that writes only from front to back. It
// takes each file in the order of its bytes, so that the input can be fetched in the same order.
#pragma once

#include "engine/write/schedule.h"
#include "engine/write/streamed_file.h"

namespace reshard {

class StreamSchedule {
 public:
  /// `before_closing` is that of each StreamedFile.
  StreamSchedule(std::deque<OutputFile>& files, const BufferSizes& sizes, WorkerPool& pool,
                 const std::function<void(const Location&)>& before_closing);

  /// Writes all files. Those in a store that writes anywhere must have been created. In any other
  /// store, the last file is the last to appear.
  void run(std::deque<Worker>& workers, std::atomic<int64_t>& done_bytes);

 private:
  struct File {
    OutputFile* output = nullptr;
    /// Null if the store writes anywhere.
    std::unique_ptr<StreamedFile> stream;
    /// The tilings of each entry that has any.
    std::map<size_t, std::vector<Tiling>> tilings;
    int64_t cached_bytes = 0;
  };

  void find_tilings(File& file) const;
  ReadTask task_for(File& file, std::deque<Worker>& workers, std::atomic<int64_t>& done_bytes);
  void foresee(const File& file, int64_t window, Reads& reads) const;
  /// The number of files from `first` on that are written side by side.
  size_t group_size(size_t first) const;

  WorkerPool& pool_;
  int64_t window_bytes_;
  std::vector<File> files_;
};

}  // namespace reshard
