// One file of a plan while it is being written.
#pragma once

#include <atomic>
#include <list>

#include "core/plan.h"
#include "engine/read/gather.h"
#include "storage/files.h"

namespace reshard {

/// One thread's buffers and descriptors.
class Worker {
 public:
  Worker(ChecksumTracker* tracker, int64_t scratch_bytes, int64_t most_open_files)
      : gatherer_(tracker, scratch_bytes), most_open_files_(most_open_files) {}

  Gatherer& gatherer() { return gatherer_; }
  Bytes buffer(int64_t size_bytes) { return buffer_.take(size_bytes); }
  /// Stays valid until the next call. A file must always be asked for in one mode.
  Store::File& file(const Location& path, Store::Mode mode);
  /// For what a file already holds.
  Bytes spare_buffer(int64_t size_bytes) { return spare_buffer_.take(size_bytes); }
  void close_files();

 private:
  Gatherer gatherer_;
  int64_t most_open_files_;
  Buffer buffer_;
  Buffer spare_buffer_;
  std::list<std::pair<Location, FileHandle>> files_;  ///< The latest first.
};

using CrcField = std::array<char, sizeof(uint32_t)>;
/// The offset and the bytes of each CRC field of a file, in order.
using Patches = std::vector<std::pair<int64_t, CrcField>>;

/// The `write_` functions may be called from many threads at once, and return the bytes written.
class OutputFile {
 public:
  struct Options {
    /// Keeps a CRC of every entry, for `read_back`.
    bool sums_everything = false;
    /// Has the disk write while the job runs, and waits for it in `finish`.
    bool syncs = false;
    /// Only finds out whether the file, which must be there, holds what it should.
    bool only_compares = false;
    /// Unset for the usual ones.
    std::optional<uint32_t> most_permissions;
  };

  OutputFile(Location path, Layout layout, Options options);
  const Location& path() const { return path_; }
  int64_t size_bytes() const { return layout_.size_bytes(); }
  const std::vector<Entry>& entries() const { return layout_.entries(); }

  /// Leaves an entry to `write_tile` or `write_part`; windows pass over it.
  void set_tiled(size_t entry) { states_[entry].is_tiled = true; }

  /// A file that is already there, from a job that was killed, is compared with what it should
  /// hold, and written only where it differs.
  void create();
  /// Whether such a file needed no data.
  bool was_kept() const { return is_taken_over_ && !was_mended_; }
  /// Both ends move back to the start of an element, so windows need only meet.
  int64_t write_window(int64_t begin, int64_t end, Worker& worker);
  int64_t write_tile(size_t entry, Run tile, Worker& worker);
  /// Takes finished bytes for `offset` within an entry.
  void write_part(size_t entry, int64_t offset, std::string_view bytes, Worker& worker);
  /// Fills in the CRC fields, once all else is written.
  void finish();
  /// Does the work of `create`, the `write_` functions and `finish` on one thread, for a store that
  /// takes a file only from front to back. `on_written` is told of each block.
  void write_in_order(Worker& worker, const std::function<void(int64_t size_bytes)>& on_written);
  /// Checks that the disk holds what was written.
  void read_back(Worker& worker, const std::function<void()>& between_reads) const;

 private:
  struct State {
    bool is_tiled = false;
    std::atomic<uint32_t> crc = 0;
  };

  Patches patches() const;
  size_t entry_at(int64_t offset) const;
  int64_t element_start(int64_t offset) const;
  FileHandle create_empty() const;
  /// The bytes from `begin` to `end`, with zeros in the CRC fields. They last until the next call.
  Bytes gather(int64_t begin, int64_t end, Worker& worker);
  int64_t write_stretch(int64_t begin, int64_t end, Worker& worker);
  void put(int64_t offset, std::string_view bytes, Worker& worker);
  Store::Mode mode() const;
  bool holds(int64_t offset, std::string_view bytes, Worker& worker) const;
  /// `gatherer` is given if it has just filled `bytes`.
  void add_to_sum(size_t entry, int64_t offset, std::string_view bytes,
                  const Gatherer* gatherer = nullptr);

  Location path_;
  Layout layout_;
  Options options_;
  std::vector<State> states_;
  bool is_taken_over_ = false;
  std::atomic<bool> was_mended_ = false;
  std::atomic<int64_t> written_bytes_ = 0;
  /// In order. Only for a file that was taken over.
  std::vector<int64_t> crc_fields_;
};

}  // namespace reshard
