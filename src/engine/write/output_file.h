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
  /// Opens a file, or reuses its handle. The result is valid until the next call. Each file must
  /// always be asked for in the same mode.
  Store::File& file(const Location& path, Store::Mode mode);
  /// A second buffer, for reading what an existing file holds.
  Bytes spare_buffer(int64_t size_bytes) { return spare_buffer_.take(size_bytes); }
  void close_files();

 private:
  Gatherer gatherer_;
  int64_t most_open_files_;
  Buffer buffer_;
  Buffer spare_buffer_;
  std::list<std::pair<Location, FileHandle>> files_;  ///< The most recently used comes first.
};

using CrcField = std::array<char, sizeof(uint32_t)>;
/// The offset and the bytes of each CRC field of a file, in order.
using Patches = std::vector<std::pair<int64_t, CrcField>>;

/// The offset of each CRC field of a file, in order, with the entry whose CRC it takes.
using CrcPlaces = std::vector<std::pair<int64_t, size_t>>;

/// Copies the CRC fields, or the parts of them, that fall within `bytes`, which lie at `offset`.
void apply_patches(const Patches& patches, int64_t offset, Bytes bytes);

/// Writes a layout to a file. Many threads may call `write_window`, `write_tile` and `write_part`
/// at once. The first two return the number of bytes written.
class OutputFile {
 public:
  struct Options {
    /// Keeps a CRC of every entry, for `read_back`.
    bool sums_everything = false;
    /// Starts flushing while the job runs, and waits for the disk in `finish`.
    bool syncs = false;
    /// Only finds out whether the file, which must be there, holds what it should.
    bool only_compares = false;
    /// The widest permissions that the file may get. Unset for the usual ones.
    std::optional<uint32_t> most_permissions;
  };

  OutputFile(Location path, Layout layout, Options options);
  const Location& path() const { return path_; }
  int64_t size_bytes() const { return layout_.size_bytes(); }
  const std::vector<Entry>& entries() const { return layout_.entries(); }

  /// Makes `write_window` skip an entry, which `write_tile` or `write_part` will write instead.
  void set_tiled(size_t entry) {
    states_[entry].is_tiled = true;
    has_tiles_ = true;
  }
  /// The same for only those pages of the file that lie wholly within an entry, which the caller
  /// will write whole. The file can then still be direct.
  void set_pages_taken(size_t entry) { states_[entry].are_pages_taken = true; }
  /// The part of the file that windows skip within an entry. It may be empty.
  std::pair<int64_t, int64_t> skipped_in(size_t entry) const;
  /// Whether windows go past the page cache. Tiles do not fill whole pages, and a file that took
  /// both kinds of writes would make each wait for the other.
  bool is_direct() const {
    return options_.syncs && !has_tiles_ && size_bytes() >= kLeastDirectBytes;
  }

  /// Creates the file in its final size. One that a killed job has left is reused instead: it is
  /// compared with what it should hold, and written only where it differs.
  /// Returns whether it made a new file.
  bool create();
  /// Whether the file was reused, and already had all the right data.
  bool was_kept() const { return is_reused_ && !had_wrong_bytes_; }
  /// Writes a range of the file, which may start and end within an element.
  int64_t write_window(int64_t begin, int64_t end, Worker& worker);
  int64_t write_tile(size_t entry, Run tile, Worker& worker);
  /// Writes bytes that the caller has gathered at `offset` within an entry.
  void write_part(size_t entry, int64_t offset, std::string_view bytes, Worker& worker);
  /// Fills in the remaining CRC fields, once all else is written.
  void finish();
  /// Checks that the disk holds what was written.
  void read_back(Worker& worker, const std::function<void()>& between_reads) const;

  // The parts of the above, for a writer that places the bytes by itself.

  const Options& options() const { return options_; }
  bool is_tiled(size_t entry) const { return states_[entry].is_tiled; }
  size_t entry_at(int64_t offset) const;
  /// The start of the element that has the byte at `offset`.
  int64_t element_start(int64_t offset) const;
  FileHandle create_empty() const;
  /// Gathers the bytes from `begin` on, with zeros in the CRC fields, and adds them to the CRCs.
  void fill(int64_t begin, Bytes into, Worker& worker);
  /// Gathers a tile, adds it to its entry's CRC, and passes each stretch to `place` with its offset
  /// in the file. Returns the number of bytes.
  int64_t fill_tile(size_t entry, Run tile, Worker& worker,
                    const std::function<void(int64_t offset, std::string_view bytes)>& place);
  CrcPlaces crc_places() const;
  /// The CRC of an entry, once all its bytes have been added.
  CrcField crc_of_entry(size_t entry) const;
  void set_kept(bool is_kept) {
    is_reused_ = true;
    had_wrong_bytes_ = !is_kept;
  }

 private:
  struct State {
    bool is_tiled = false;
    bool are_pages_taken = false;
    /// How many of the entry's CRC fields were filled in before their window was written.
    std::atomic<uint8_t> filled_fields = 0;
    std::atomic<uint32_t> crc = 0;
    std::atomic<int64_t> summed_bytes = 0;
  };

  static constexpr int64_t kLeastDirectBytes = int64_t{4} << 20;

  Patches patches() const;
  int64_t write_range(int64_t begin, int64_t end, Worker& worker);
  void gather(int64_t begin, Bytes into, Worker& worker) const;
  /// Adds bytes to their entry's CRC. Pass the `gatherer` that has just filled them, if any.
  void add_to_sum(size_t entry, int64_t offset, std::string_view bytes,
                  const Gatherer* gatherer = nullptr);
  void add_to_sums(int64_t begin, std::string_view bytes, const Gatherer& gatherer);
  void fill_known_fields(int64_t begin, Bytes window);
  void put(int64_t offset, std::string_view bytes, Worker& worker);
  /// Counts bytes that were just written, and keeps them from piling up in the page cache.
  void flush_now_and_then(Store::File& file, int64_t new_bytes);
  Store::Mode mode() const;
  bool holds(int64_t offset, std::string_view bytes, Worker& worker) const;

  Location path_;
  Layout layout_;
  Options options_;
  std::vector<State> states_;
  CrcPlaces fields_;
  bool has_tiles_ = false;
  bool is_reused_ = false;
  std::atomic<bool> had_wrong_bytes_ = false;
  std::atomic<int64_t> written_bytes_ = 0;
  /// Zeros for every CRC field of a reused file, so that comparing ignores what they hold.
  Patches blank_fields_;
};

}  // namespace reshard
