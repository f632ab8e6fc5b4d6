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
  sweeps_ =
      Sweep::claim(files, sizes.fixed_window > 0 ? sizes.fixed_window : sizes.largest_buffer,
                   [&](size_t file, size_t entry) { return interleavings[file][entry] != kTiled; });
  for (size_t i = 0; i < files.size(); ++i) add(files[i], sizes, interleavings[i]);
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
      tilings_.emplace_back(std::move(run), buffer_bytes(wanted));
      tiled_entries_.push_back({&file, i});
    });
  }
  const auto pieces = static_cast<uint64_t>(std::clamp(mean_interleaving, 1.0, 65536.0));
  const int64_t wanted = kWantedReadBytes * static_cast<int64_t>(std::bit_ceil(pieces));
  windows_.push_back({&file, buffer_bytes(std::max(kWindowBytes, wanted))});
}

std::vector<Chore> Schedule::chores(std::deque<Worker>& workers,
                                    std::atomic<int64_t>& done_bytes) const {
  std::vector<Chore> chores =
      tile_chores(tilings_, crew_, [&](size_t position, Run tile, int worker) {
        const auto [file, entry] = tiled_entries_[position];
        done_bytes += file->write_tile(entry, std::move(tile), workers[worker]);
      });
  for (const Sweep& sweep : sweeps_) {
    chores.push_back({sweep.steps(), [&](int64_t step, int worker) {
                        done_bytes += sweep.write(step, workers[worker]);
                      }});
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
