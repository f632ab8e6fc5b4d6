// Decides how each entry of some files is made, and turns that into chores.
#pragma once

#include <deque>
#include <vector>

#include "engine/crew.h"
#include "engine/output_file.h"
#include "engine/sweep.h"
#include "engine/tiling.h"

namespace reshard {

struct BufferSizes {
  /// One thread's share of the budget; a power of two.
  int64_t largest_buffer = kWindowBytes;
  /// If not zero, the size of every window and tile.
  int64_t fixed_window = 0;
};

class Schedule {
 public:
  /// Resolves every entry once, so a damaged header is found before anything is written.
  Schedule(std::deque<OutputFile>& files, const BufferSizes& sizes, Crew& crew);

  std::vector<Chore> chores(std::deque<Worker>& workers, std::atomic<int64_t>& done_bytes) const;
  /// About the most memory that one worker will use.
  int64_t bytes_per_worker() const;

 private:
  /// How an entry is best read.
  struct Survey {
    bool is_tiled = false;
    /// How many pieces a window must span to come back to the first one's source.
    int64_t interleaving = 1;
    int64_t runs = 0;
  };
  struct Windows {
    OutputFile* file;
    int64_t window_bytes;
  };
  struct TiledEntry {
    OutputFile* file;
    size_t entry;
  };

  static Survey survey(const Entry& entry);
  void add(OutputFile& file, const BufferSizes& sizes, std::span<const Survey> surveys);

  const Crew& crew_;
  int64_t largest_buffer_ = kWindowBytes;
  std::vector<Windows> windows_;
  std::vector<Sweep> sweeps_;
  std::vector<Tiling> tilings_;
  /// For each tiling.
  std::vector<TiledEntry> tiled_entries_;
};

}  // namespace reshard
