// A file that its store takes only from front to back. Many threads make its windows, and each
// waits for its turn to pass one on.
#pragma once

#include <condition_variable>

#include "base/worker_pool.h"
#include "engine/write/output_file.h"

namespace reshard {

/// A number that only grows, and that workers can wait for.
class Counter {
 public:
  void add(int64_t count);
  /// Throws if the pool stops before the number is reached.
  void wait_for(int64_t count, const WorkerPool& pool);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t count_ = 0;
};

/// Windows must be started in their order, and each after the tiles of the entries in it.
class StreamedFile {
 public:
  /// `before_closing` is called when only the last step is missing for the file to appear.
  StreamedFile(OutputFile& file, const WorkerPool& pool,
               std::function<void(const Location&)> before_closing);

  /// The file that is being compared, or null if this one is written.
  const Source* existing() const { return existing_.get(); }

  /// Tiles scatter over their entry, so that is put together in a temporary file.
  void write_tile(size_t entry, Run tile, Worker& worker);
  /// Writes the window with the number `index`, and returns its size.
  int64_t write_window(int64_t index, int64_t begin, int64_t end, Worker& worker);
  /// Makes the file appear. All windows must have been written.
  void close();

 private:
  struct Spool {
    std::once_flag is_open;
    FileHandle file;
    Counter written_bytes;
  };

  void fill(int64_t begin, Bytes into, Worker& worker);
  void set_crc_fields(int64_t begin, Bytes bytes) const;
  void pass_on(int64_t begin, Bytes bytes, Worker& worker);

  OutputFile& file_;
  const WorkerPool& pool_;
  std::function<void(const Location&)> before_closing_;
  CrcPlaces fields_;
  std::map<size_t, Spool> spools_;
  Counter passed_windows_;
  FileHandle handle_;
  SourcePtr existing_;
  bool differs_ = false;
};

}  // namespace reshard
