#include "engine/write/stream_schedule.h"

#include "engine/read/batches.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

constexpr int64_t kStreamWindowBytes = int64_t{1} << 20;
constexpr size_t kMostFilesInGroup = 64;

std::string_view name_of_largest_entry(const OutputFile& file) {
  const auto largest = std::ranges::max_element(file.entries(), {}, [](const Entry& entry) {
    return entry.name.empty() ? -1 : entry.tensor.size_bytes();
  });
  return largest == file.entries().end() ? std::string_view() : largest->name;
}

}  // namespace

StreamSchedule::StreamSchedule(std::deque<OutputFile>& files, const BufferSizes& sizes,
                               WorkerPool& pool,
                               const std::function<void(const Location&)>& before_closing)
    : pool_(pool), window_bytes_(sizes.fixed_window > 0 ? sizes.fixed_window : kStreamWindowBytes) {
  std::vector<Tensor> tensors;
  for (OutputFile& file : files) {
    files_.push_back({&file});
    for (const Entry& entry : file.entries()) tensors.push_back(entry.tensor);
  }
  open_large_items(tensors, pool);
  pool.run({std::ssize(files_), [&](int64_t i, int /*worker*/) {
              find_tilings(files_[i]);
              if (!files[i].path().store().abilities().writes_anywhere)
                files_[i].stream = std::make_unique<StreamedFile>(files[i], pool, before_closing);
            }});
}

void StreamSchedule::find_tilings(File& file) const {
  for (size_t i = 0; i < file.output->entries().size(); ++i) {
    const Entry& entry = file.output->entries()[i];
    bool is_tiled = false;
    const auto look_at = [&](const Run& run) {
      is_tiled = is_tiled || needs_tiles(run);
      file.cached_bytes =
          std::max(file.cached_bytes, run.source->is_sequential() ? 2 * kDecompressorBytes
                                                                  : run.source->cached_bytes());
    };
    // An item that is still closed is small, and will come from memory in any order.
    std::vector<Unopened> closed;
    entry.tensor.visit_range(0, entry.tensor.numel(), 0, look_at, &closed);
    if (!is_tiled) continue;
    file.output->set_tiled(i);
    entry.tensor.visit_range(0, entry.tensor.numel(), entry.offset, [&](Run run) {
      file.tilings[i].emplace_back(std::move(run), window_bytes_);
    });
  }
}

void StreamSchedule::foresee(const File& file, int64_t window, Reads& reads) const {
  const OutputFile& output = *file.output;
  const int64_t begin = output.element_start(window * window_bytes_);
  const int64_t end = output.element_start((window + 1) * window_bytes_);
  if (file.stream && file.stream->existing() != nullptr)
    reads.extents.push_back({file.stream->existing(), begin, end});
  for (size_t i = output.entry_at(begin);
       i < output.entries().size() && output.entries()[i].offset < end; ++i) {
    const Entry& entry = output.entries()[i];
    if (output.is_tiled(i)) continue;
    const int64_t width = width_of(entry.tensor.dtype());
    reads.add(entry.tensor, (std::max(begin, entry.offset) - entry.offset) / width,
              (std::min(end, entry.end()) - entry.offset) / width);
  }
}

ReadTask StreamSchedule::task_for(File& file, std::deque<Worker>& workers,
                                  std::atomic<int64_t>& done_bytes) {
  const int64_t windows = std::max<int64_t>(1, divide_up(file.output->size_bytes(), window_bytes_));
  const auto write = [&, windows](int64_t index, Worker& worker) {
    const int64_t begin = index * window_bytes_;
    done_bytes += file.stream
                      ? file.stream->write_window(index, begin, begin + window_bytes_, worker)
                      : file.output->write_window(begin, begin + window_bytes_, worker);
    if (file.stream && index + 1 == windows && &file != &files_.back()) file.stream->close();
  };
  std::vector<ReadTask> parts;
  int64_t next = 0;
  const auto add_windows_up_to = [&](int64_t end) {
    const int64_t first = std::exchange(next, end);
    parts.push_back(
        {{end - first,
          [&workers, write, first](int64_t i, int worker) { write(first + i, workers[worker]); }},
         [this, &file, first](int64_t i, Reads& reads) { foresee(file, first + i, reads); }});
  };
  for (const auto& [position, tilings] : file.tilings) {
    add_windows_up_to(file.output->entries()[position].offset / window_bytes_);
    append(parts, tile_tasks(tilings, pool_, [&, entry = position](size_t, Run tile, int worker) {
             if (file.stream)
               return file.stream->write_tile(entry, std::move(tile), workers[worker]);
             done_bytes += file.output->write_tile(entry, std::move(tile), workers[worker]);
           }));
  }
  add_windows_up_to(windows);
  return one_after_another(std::move(parts));
}

/// The files of several ranks have shares of the same tensors, so their input is fetched only once
/// if they advance together. Each of them holds a part of an upload while it is open.
size_t StreamSchedule::group_size(size_t first) const {
  const std::string_view name = name_of_largest_entry(*files_[first].output);
  int64_t room = pool_.context().remote_budget().upload_bytes / 2;
  size_t end = first;
  for (; end < files_.size() && end - first < kMostFilesInGroup; ++end) {
    constexpr int64_t kMostParts = 10000;
    const int64_t size = files_[end].output->size_bytes();
    if (files_[end].stream) room -= std::max(std::min(size, kRequestBytes), size / kMostParts);
    if (room < 0 || name_of_largest_entry(*files_[end].output) != name) break;
  }
  return std::max<size_t>(end - first, 1);
}

void StreamSchedule::run(std::deque<Worker>& workers, std::atomic<int64_t>& done_bytes) {
  std::vector<ReadTask> groups;
  int64_t cached_bytes = 0;
  for (size_t first = 0; first < files_.size();) {
    std::vector<ReadTask> tasks;
    for (File& file : std::span(files_).subspan(first, group_size(first))) {
      tasks.push_back(task_for(file, workers, done_bytes));
      cached_bytes = std::max(cached_bytes, file.cached_bytes);
    }
    first += tasks.size();
    groups.push_back(side_by_side(std::move(tasks)));
  }
  run_reads(std::move(groups), pool_,
            {.is_remote = true, .bytes_per_worker = (2 * window_bytes_) + cached_bytes});
  if (files_.back().stream) files_.back().stream->close();
}

}  // namespace reshard
