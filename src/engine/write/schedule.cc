#include "engine/write/schedule.h"

#include <bit>

#include "engine/read/batches.h"

namespace reshard {
namespace {

constexpr int64_t kTransposedTileBytes = int64_t{4} << 20;
/// This bounds memory, since all runs of a window are held at once.
constexpr int64_t kMostRunsPerWindow = 32768;

}  // namespace

Schedule::AccessPattern Schedule::access_pattern_of(const Entry& entry) {
  AccessPattern pattern;
  const Source* last_file = nullptr;
  int64_t changes_of_file = 0;
  entry.tensor.visit_all([&](const Run& run) {
    pattern.is_tiled = pattern.is_tiled || needs_tiles(run);
    pattern.interleaving = std::max(pattern.interleaving, interleaving_of(run));
    ++pattern.runs;
    pattern.cached_bytes = std::max(pattern.cached_bytes, run.source->cached_bytes());
    const Source* file = run.source->file_position().file;
    if (file != nullptr && std::exchange(last_file, file) != file) ++changes_of_file;
  });
  // Tiny pieces call for a wider window, which also covers their neighbours from the next tensors.
  if (entry.tensor.size_bytes() < changes_of_file * kEfficientReadBytes)
    pattern.interleaving = std::max(pattern.interleaving, changes_of_file);
  return pattern;
}

Schedule::Schedule(std::deque<OutputFile>& files, const BufferSizes& sizes, WorkerPool& pool)
    : pool_(pool) {
  std::vector<Tensor> tensors;
  std::vector<std::vector<AccessPattern>> patterns(files.size());
  std::vector<Task> tasks;
  for (size_t i = 0; i < files.size(); ++i) {
    for (const Entry& entry : files[i].entries()) tensors.push_back(entry.tensor);
    patterns[i].resize(files[i].entries().size());
    tasks.push_back({std::ssize(patterns[i]), [&, i](int64_t entry, int /*worker*/) {
                       patterns[i][entry] = access_pattern_of(files[i].entries()[entry]);
                     }});
  }
  open_items(tensors, pool);
  pool.run(tasks);
  scatters_ = ColumnScatter::claim(
      files, sizes.fixed_window > 0 ? sizes.fixed_window : sizes.largest_buffer,
      [&](size_t file, size_t entry) { return !patterns[file][entry].is_tiled; });
  for (const ColumnScatter& scatter : scatters_)
    scatter_bytes_ = std::max(scatter_bytes_, scatter.buffer_bytes());
  for (size_t i = 0; i < files.size(); ++i) add(files[i], sizes, patterns[i]);
}

void Schedule::add(OutputFile& file, const BufferSizes& sizes,
                   std::span<const AccessPattern> patterns) {
  const auto buffer_bytes = [&](int64_t ideal) {
    const int64_t size =
        sizes.fixed_window > 0 ? sizes.fixed_window : std::min(ideal, sizes.largest_buffer);
    largest_buffer_ = std::max(largest_buffer_, size);
    return size;
  };
  double mean_interleaving = 0;
  int64_t runs = 1;
  for (size_t i = 0; i < patterns.size(); ++i) {
    const Entry& entry = file.entries()[i];
    cached_bytes_ = std::max(cached_bytes_, patterns[i].cached_bytes);
    if (!patterns[i].is_tiled) {
      mean_interleaving += static_cast<double>(patterns[i].interleaving) *
                           static_cast<double>(entry.tensor.size_bytes()) /
                           static_cast<double>(file.size_bytes() + 1);
      runs += patterns[i].runs;
      continue;
    }
    file.set_tiled(i);
    entry.tensor.visit_range(0, entry.tensor.numel(), entry.offset, [&](Run run) {
      const bool is_stream = run.source->is_sequential();
      if (is_stream) largest_buffer_ = std::max(largest_buffer_, kDecompressorBytes);
      tilings_.emplace_back(std::move(run),
                            buffer_bytes(is_stream ? kWindowBytes : kTransposedTileBytes));
      tiled_entries_.push_back({&file, i});
    });
  }
  const auto pieces = static_cast<uint64_t>(std::clamp(mean_interleaving, 1.0, 65536.0));
  const auto run_bytes = std::bit_floor<uint64_t>(std::min(file.size_bytes() / runs, kWindowBytes));
  const uint64_t usual_bytes = file.is_direct() ? kHugePageBytes : kWindowBytes;
  const auto ideal = static_cast<int64_t>(
      std::min(std::max(usual_bytes, kEfficientReadBytes * std::bit_ceil(pieces)),
               kMostRunsPerWindow * run_bytes));
  windows_.push_back({&file, buffer_bytes(std::max(kWindowBytes, ideal))});
}

/// Beside its buffer, a worker has scratch memory, a batch of small reads and a window's runs.
int64_t Schedule::bytes_per_worker() const {
  return std::max(largest_buffer_, scatter_bytes_) + largest_buffer_ + (2 * kWindowBytes) +
         cached_bytes_;
}

std::vector<ReadTask> Schedule::tasks(std::deque<Worker>& workers,
                                      std::atomic<int64_t>& done_bytes) const {
  std::vector<ReadTask> tasks =
      tile_tasks(tilings_, pool_, [&](size_t position, Run tile, int worker) {
        const auto [file, entry] = tiled_entries_[position];
        done_bytes += file->write_tile(entry, std::move(tile), workers[worker]);
      });
  for (const ColumnScatter& scatter : scatters_) {
    tasks.push_back({{scatter.steps(), [&](int64_t step, int worker) {
                        done_bytes += scatter.write(step, workers[worker]);
                      }}});
  }
  for (const Windows& windows : windows_) {
    tasks.push_back({{divide_up(windows.file->size_bytes(), windows.window_bytes),
                      [&](int64_t index, int worker) {
                        const int64_t begin = index * windows.window_bytes;
                        done_bytes += windows.file->write_window(
                            begin, begin + windows.window_bytes, workers[worker]);
                      }}});
  }
  return tasks;
}

}  // namespace reshard
