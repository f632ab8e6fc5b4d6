#include "engine/read/tiling.h"

#include <numeric>

#include "engine/read/gather.h"

namespace reshard {
namespace {

Run in_target_order(Run run) {
  run.simplify(&Run::Axis::target_stride);
  return run;
}

/// The axes from the one that moves least in `stride` to the one that moves most.
std::vector<size_t> inside_out(const Run& run, int64_t Run::Axis::* stride) {
  std::vector<size_t> order(run.axes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t axis) { return run.axes[axis].*stride; });
  return order;
}

}  // namespace

bool needs_tiles(const Run& run) {
  if (run.source->is_sequential()) return true;
  if (run.numel() * run.source_width() <= kWindowBytes) return false;
  const Run ordered = in_target_order(run);
  int64_t block_bytes = run.source_width();
  int64_t widest_inner_stride = 0;
  for (auto axis = ordered.axes.rbegin(); axis != ordered.axes.rend(); ++axis) {
    block_bytes *= axis->count;
    const bool is_transposed = axis->source_stride > 0 && axis->source_stride < widest_inner_stride;
    if (is_transposed && block_bytes > kWindowBytes) return true;
    widest_inner_stride = std::max(widest_inner_stride, axis->source_stride);
  }
  return false;
}

int64_t interleaving_of(const Run& run) {
  int64_t span_bytes = 0;
  for (const Run::Axis& axis : run.axes) {
    if (axis.count > 1) span_bytes = std::max(span_bytes, axis.count * axis.target_stride);
  }
  return std::max<int64_t>(1, span_bytes / (run.numel() * run.target_width()));
}

Tiling::Tiling(Run run, int64_t tile_bytes) : run_(std::move(run)) {
  run_.simplify(&Run::Axis::source_stride);
  extents_.assign(run_.axes.size(), 1);
  const int64_t most_elements = std::max<int64_t>(1, tile_bytes / run_.target_width());

  // Doubles the tile along the innermost axis that it does not yet span.
  const auto grow = [&](const std::vector<size_t>& order) {
    for (const size_t axis : order) {
      if (extents_[axis] == run_.axes[axis].count) continue;
      const int64_t room = most_elements / (numel_of(extents_) / extents_[axis]);
      const int64_t grown = std::min({2 * extents_[axis], run_.axes[axis].count, room});
      return std::exchange(extents_[axis], grown) < grown;
    }
    return false;
  };
  // Growing for the source and for the target in turn makes both reads and writes long. A stream
  // leaves no choice.
  const std::vector<size_t> for_source = inside_out(run_, &Run::Axis::source_stride);
  const std::vector<size_t> for_target =
      run_.source->is_sequential() ? for_source : inside_out(run_, &Run::Axis::target_stride);
  while (grow(for_source)) grow(for_target);

  for (size_t axis = 0; axis < extents_.size(); ++axis) {
    grid_.push_back(divide_up(run_.axes[axis].count, extents_[axis]));
  }
}

Run Tiling::tile(int64_t index) const {
  Run tile = run_;
  for (size_t i = grid_.size(); i-- > 0;) {
    Run::Axis& axis = tile.axes[i];
    const int64_t begin = index % grid_[i] * extents_[i];
    index /= grid_[i];
    axis.count = std::min(extents_[i], axis.count - begin);
    tile.source_offset += begin * axis.source_stride;
    tile.target_offset += begin * axis.target_stride;
  }
  return tile;
}

std::vector<ReadTask> tile_tasks(std::span<const Tiling> tilings, const WorkerPool& pool,
                                 const TileAction& act) {
  std::vector<size_t> order(tilings.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, lies_before, [&](size_t i) -> const Run& { return tilings[i].run(); });

  std::vector<ReadTask> tasks;
  for (auto first = order.begin(); first != order.end();) {
    const Source* source = tilings[*first].run().source;
    if (!source->is_sequential()) {
      const size_t position = *first++;
      tasks.push_back(
          {{tilings[position].size(),
            [=](int64_t i, int worker) { act(position, tilings[position].tile(i), worker); }},
           [=](int64_t i, Reads& reads) { reads.add(tilings[position].tile(i)); }});
      continue;
    }
    const std::vector stream(first, std::find_if(first, order.end(), [&](size_t position) {
                               return tilings[position].run().source != source;
                             }));
    first += std::ssize(stream);
    const auto pass_through = [=, &pool](int64_t /*step*/, int worker) {
      for (const size_t position : stream) {
        for (int64_t i = 0; i < tilings[position].size(); ++i) {
          pool.throw_if_stopping();
          act(position, tilings[position].tile(i), worker);
        }
      }
    };
    // Nothing tells how far a stream reaches in its file, so its reader fetches ahead by itself.
    tasks.push_back({{1, pass_through}, [](int64_t /*step*/, Reads& /*reads*/) {}});
  }
  return tasks;
}

PackedTile::PackedTile(Run tile)
    : packed_(in_target_order(std::move(tile))),
      target_offset_(std::exchange(packed_.target_offset, 0)),
      stretch_bytes_(packed_.target_width()) {
  int64_t packed_stride = stretch_bytes_;
  for (auto axis = packed_.axes.rbegin(); axis != packed_.axes.rend(); ++axis) {
    if (outer_counts_.empty() && axis->target_stride == stretch_bytes_) {
      stretch_bytes_ *= axis->count;
    } else {
      outer_counts_.insert(outer_counts_.begin(), axis->count);
      outer_strides_.insert(outer_strides_.begin(), axis->target_stride);
    }
    axis->target_stride = packed_stride;
    packed_stride *= axis->count;
  }
}

void PackedTile::scatter(std::string_view buffer,
                         const std::function<void(int64_t, std::string_view)>& write) const {
  Dims index(outer_counts_.size(), 0);
  do {
    write(target_offset_ + dot(index, outer_strides_), buffer.substr(0, stretch_bytes_));
    buffer.remove_prefix(stretch_bytes_);
  } while (next_index(index, outer_counts_));
}

}  // namespace reshard
