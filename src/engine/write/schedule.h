// Decides how each entry of some files is made, and turns that into tasks.
#pragma once

#include <deque>

#include "engine/read/tiling.h"
#include "engine/write/column_scatter.h"
#include "engine/write/output_file.h"

namespace reshard {

struct BufferSizes {
  /// One thread's share of the memory budget. It is a power of two.
  int64_t largest_buffer = kWindowBytes;
  /// If not zero, the size of every window and tile.
  int64_t fixed_window = 0;
};

/// Assigns each entry to windows (ranges of the output), tiles or a column scatter.
class Schedule {
 public:
  /// Resolves every entry once, so a damaged header is found before anything is written.
  Schedule(std::deque<OutputFile>& files, const BufferSizes& sizes, WorkerPool& pool);

  std::vector<ReadTask> tasks(std::deque<Worker>& workers, std::atomic<int64_t>& done_bytes) const;
  /// About the most memory that one worker will use.
  int64_t bytes_per_worker() const;

 private:
  /// How an entry is best read.
  struct AccessPattern {
    bool is_tiled = false;
    /// How many pieces a window must span to come back to the first one's source.
    int64_t interleaving = 1;
    int64_t runs = 0;
    int64_t cached_bytes = 0;
  };
  struct Windows {
    OutputFile* file;
    int64_t window_bytes;
  };
  struct TiledEntry {
    OutputFile* file;
    size_t entry;
  };

  static AccessPattern access_pattern_of(const Entry& entry);
  void add(OutputFile& file, const BufferSizes& sizes, std::span<const AccessPattern> patterns);

  const WorkerPool& pool_;
  int64_t largest_buffer_ = kWindowBytes;
  int64_t scatter_bytes_ = 0;
  int64_t cached_bytes_ = 0;
  std::vector<Windows> windows_;
  std::vector<ColumnScatter> scatters_;
  std::vector<Tiling> tilings_;
  /// The entry that each of `tilings_` belongs to.
  std::vector<TiledEntry> tiled_entries_;
};

}  // namespace reshard
