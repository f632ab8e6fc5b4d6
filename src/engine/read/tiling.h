// Most tensors are best made in the order of the output. A compressed stream or a large transposed
// view is not: its runs are cut into tiles that suit the source, and each tile is scattered.
#pragma once

#include "engine/read/fetch.h"

namespace reshard {

/// Whether making this run in the order of its target would read the source badly.
bool needs_tiles(const Run& run);

/// How many runs like this lie side by side in the target, as the shards of a row do.
int64_t interleaving_of(const Run& run);

/// Cuts a run into tiles of at most `tile_bytes`, shaped so that reads and writes are both long.
class Tiling {
 public:
  Tiling(Run run, int64_t tile_bytes);

  const Run& run() const { return run_; }
  int64_t size() const { return numel_of(grid_); }
  /// Tiles are numbered in the order of the source.
  Run tile(int64_t index) const;

 private:
  Run run_;
  Dims extents_;
  Dims grid_;
};

/// Receives a tile, and the position of its tiling in the list.
using TileAction = std::function<void(size_t position, Run tile, int worker)>;

/// Makes tasks that call `act` for every tile, in the order of the sources. All tiles of one
/// compressed stream form one step, so that one thread passes through the stream once.
std::vector<ReadTask> tile_tasks(std::span<const Tiling> tilings, const WorkerPool& pool,
                                 const TileAction& act);

/// A tile that is first gathered into a packed buffer, and then scattered to its places.
class PackedTile {
 public:
  explicit PackedTile(Run tile);

  /// The run that fills the buffer.
  const Run& run() const { return packed_; }
  int64_t size_bytes() const { return packed_.numel() * packed_.target_width(); }

  /// Calls `write` with each part of `buffer` that is contiguous in the target, and its offset.
  void scatter(std::string_view buffer,
               const std::function<void(int64_t offset, std::string_view bytes)>& write) const;

 private:
  Run packed_;
  int64_t target_offset_;
  int64_t stretch_bytes_;
  Dims outer_counts_;
  Dims outer_strides_;
};

}  // namespace reshard
