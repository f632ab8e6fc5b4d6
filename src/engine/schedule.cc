#include "engine/schedule.h"

#include <algorithm>
#include <bit>

namespace reshard {
namespace {

/// A window grows until the pieces that it reads are about this long.
constexpr int64_t kWantedReadBytes = int64_t{32} << 10;
constexpr int64_t kTransposedTileBytes = int64_t{4} << 20;
/// In place of an interleaving, for an entry that is not made in windows.
constexpr int64_t kTiled = 0;

void visit_all(const Entry& entry, const RunVisitor& visit) {
  entry.tensor.visit_range(0, entry.tensor.numel(), entry.offset, visit);
}

int64_t survey(const Entry& entry) {
  bool is_tiled = false;
  int64_t interleaving = 1;
  visit_all(entry, [&](const Run& run) {
    is_tiled = is_tiled || needs_tiles(run);
    interleaving = std::max(interleaving, interleaving_of(run));
  });
  return is_tiled ? kTiled : interleaving;
}

}  // namespace

Schedule::Schedule(std::deque<OutputFile>& files, const BufferSizes& sizes, Crew& crew)
    : crew_(crew) {
  std::vector<std::vector<int64_t>> interleavings(files.size());
  std::vector<Chore> surveys;
  for (size_t i = 0; i < files.size(); ++i) {
    interleavings[i].resize(files[i].entries().size());
    surveys.push_back({std::ssize(interleavings[i]), [&, i](int64_t entry, int /*worker*/) {
                         interleavings[i][entry] = survey(files[i].entries()[entry]);
                       }});
  }
  crew.run(surveys);
  for (size_t i = 0; i < files.size(); ++i) add(files[i], sizes, interleavings[i]);
  std::ranges::sort(tiles_, lies_before,
                    [](const Tiles& tiles) -> const Run& { return tiles.tiling.run(); });
}

void Schedule::add(OutputFile& file, const BufferSizes& sizes,
                   std::span<const int64_t> interleavings) {
  const auto buffer_bytes = [&](int64_t wanted) {
    return sizes.fixed_window > 0 ? sizes.fixed_window : std::min(wanted, sizes.largest_buffer);
  };
  double mean_interleaving = 0;
  for (size_t i = 0; i < interleavings.size(); ++i) {
    const Entry& entry = file.entries()[i];
    mean_interleaving += static_cast<double>(interleavings[i]) *
                         static_cast<double>(entry.tensor.size_bytes()) /
                         static_cast<double>(file.size_bytes() + 1);
    if (interleavings[i] != kTiled) continue;
    file.set_tiled(i);
    visit_all(entry, [&](Run run) {
      const int64_t wanted = run.source->is_sequential() ? kWindowBytes : kTransposedTileBytes;
      tiles_.push_back({&file, i, Tiling(std::move(run), buffer_bytes(wanted))});
    });
  }
  const auto pieces = static_cast<uint64_t>(std::clamp(mean_interleaving, 1.0, 65536.0));
  const int64_t wanted = kWantedReadBytes * static_cast<int64_t>(std::bit_ceil(pieces));
  windows_.push_back({&file, buffer_bytes(std::max(kWindowBytes, wanted))});
}

std::vector<Chore> Schedule::chores(std::deque<Worker>& workers,
                                    std::atomic<int64_t>& done_bytes) const {
  const auto write_tile = [&](const Tiles& tiles, int64_t index, int worker) {
    done_bytes += tiles.file->write_tile(tiles.entry, tiles.tiling.tile(index), workers[worker]);
  };
  std::vector<Chore> chores;
  for (auto first = tiles_.begin(); first != tiles_.end();) {
    const Source* source = first->tiling.run().source;
    if (!source->is_sequential()) {
      chores.push_back({first->tiling.size(), std::bind_front(write_tile, std::cref(*first))});
      ++first;
      continue;
    }
    // All that a stream feeds is one step, so that one thread passes through it once.
    const std::span stream(first, std::find_if(first, tiles_.end(), [&](const Tiles& tiles) {
                             return tiles.tiling.run().source != source;
                           }));
    chores.push_back({1, [this, stream, write_tile](int64_t /*step*/, int worker) {
                        for (const Tiles& tiles : stream) {
                          for (int64_t i = 0; i < tiles.tiling.size(); ++i) {
                            crew_.throw_if_stopping();
                            write_tile(tiles, i, worker);
                          }
                        }
                      }});
    first += std::ssize(stream);
  }
  for (const Windows& windows : windows_) {
    chores.push_back({divide_up(windows.file->size_bytes(), windows.window_bytes),
                      [&](int64_t index, int worker) {
                        const int64_t begin = index * windows.window_bytes;
                        done_bytes += windows.file->write_window(
                            begin, begin + windows.window_bytes, workers[worker]);
                      }});
  }
  return chores;
}

}  // namespace reshard
