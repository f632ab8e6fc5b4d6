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

 private:
  struct Windows {
    OutputFile* file;
    int64_t window_bytes;
  };
  struct TiledEntry {
    OutputFile* file;
    size_t entry;
  };

  void add(OutputFile& file, const BufferSizes& sizes, std::span<const int64_t> interleavings);

  const Crew& crew_;
  std::vector<Windows> windows_;
  std::vector<Sweep> sweeps_;
  std::vector<Tiling> tilings_;
  /// For each tiling.
  std::vector<TiledEntry> tiled_entries_;
};

}  // namespace reshard
