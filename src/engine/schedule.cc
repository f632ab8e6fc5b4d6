#include "engine/schedule.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "engine/batches.h"

namespace reshard {
namespace {

constexpr int64_t kTransposedTileBytes = int64_t{4} << 20;
/// A window's runs are all held at once.
constexpr int64_t kMostRunsPerWindow = 32768;

void visit_all(const Entry& entry, const RunVisitor& visit) {
  entry.tensor.visit_range(0, entry.tensor.numel(), entry.offset, visit);
}

}  // namespace

Schedule::Survey Schedule::survey(const Entry& entry) {
  Survey survey;
  const Source* last_file = nullptr;
  int64_t changes_of_file = 0;
  visit_all(entry, [&](const Run& run) {
    survey.is_tiled = survey.is_tiled || needs_tiles(run);
    survey.interleaving = std::max(survey.interleaving, interleaving_of(run));
    ++survey.runs;
    const Source* file = run.source->locus().file;
    if (file != nullptr && std::exchange(last_file, file) != file) ++changes_of_file;
  });
  // The next pieces in the same files belong to the next tensors.
  if (entry.tensor.size_bytes() < changes_of_file * kWantedReadBytes)
    survey.interleaving = std::max(survey.interleaving, changes_of_file);
  return survey;
}

Schedule::Schedule(std::deque<OutputFile>& files, const BufferSizes& sizes, Crew& crew)
    : crew_(crew) {
  std::vector<Tensor> tensors;
  std::vector<std::vector<Survey>> surveys(files.size());
  std::vector<Chore> chores;
  for (size_t i = 0; i < files.size(); ++i) {
    for (const Entry& entry : files[i].entries()) tensors.push_back(entry.tensor);
    surveys[i].resize(files[i].entries().size());
    chores.push_back({std::ssize(surveys[i]), [&, i](int64_t entry, int /*worker*/) {
                        surveys[i][entry] = survey(files[i].entries()[entry]);
                      }});
  }
  open_items(tensors, crew);
  crew.run(chores);
  sweeps_ = Sweep::claim(files, sizes.fixed_window > 0 ? sizes.fixed_window : sizes.largest_buffer,
                         [&](size_t file, size_t entry) { return !surveys[file][entry].is_tiled; });
  for (const Sweep& sweep : sweeps_)
    largest_buffer_ = std::max(largest_buffer_, sweep.buffer_bytes());
  for (size_t i = 0; i < files.size(); ++i) add(files[i], sizes, surveys[i]);
}

void Schedule::add(OutputFile& file, const BufferSizes& sizes, std::span<const Survey> surveys) {
  const auto buffer_bytes = [&](int64_t wanted) {
    const int64_t size =
        sizes.fixed_window > 0 ? sizes.fixed_window : std::min(wanted, sizes.largest_buffer);
    largest_buffer_ = std::max(largest_buffer_, size);
    return size;
  };
  double mean_interleaving = 0;
  int64_t runs = 1;
  for (size_t i = 0; i < surveys.size(); ++i) {
    const Entry& entry = file.entries()[i];
    if (!surveys[i].is_tiled) {
      mean_interleaving += static_cast<double>(surveys[i].interleaving) *
                           static_cast<double>(entry.tensor.size_bytes()) /
                           static_cast<double>(file.size_bytes() + 1);
      runs += surveys[i].runs;
      continue;
    }
    file.set_tiled(i);
    visit_all(entry, [&](Run run) {
      const bool is_stream = run.source->is_sequential();
      if (is_stream) largest_buffer_ = std::max(largest_buffer_, kDecompressorBytes);
      tilings_.emplace_back(std::move(run),
                            buffer_bytes(is_stream ? kWindowBytes : kTransposedTileBytes));
      tiled_entries_.push_back({&file, i});
    });
  }
  const auto pieces = static_cast<uint64_t>(std::clamp(mean_interleaving, 1.0, 65536.0));
  const auto run_bytes = std::bit_floor<uint64_t>(std::min(file.size_bytes() / runs, kWindowBytes));
  const auto wanted = static_cast<int64_t>(
      std::min(kWantedReadBytes * std::bit_ceil(pieces), kMostRunsPerWindow * run_bytes));
  windows_.push_back({&file, buffer_bytes(std::max(kWindowBytes, wanted))});
}

/// Beside its buffer it has scratch memory, a batch of small reads, and a window's runs.
int64_t Schedule::bytes_per_worker() const { return 2 * (largest_buffer_ + kWindowBytes); }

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
