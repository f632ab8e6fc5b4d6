#include "engine/write/executor.h"

#include <bit>
#include <deque>

#include "engine/read/read_into.h"
#include "engine/read/replicas.h"
#include "engine/write/output_file.h"
#include "engine/write/schedule.h"
#include "engine/write/stream_schedule.h"

namespace reshard {
namespace {

/// Outputs are taken in waves of about this many entries, to bound what their headers occupy.
constexpr size_t kEntriesPerWave = 20000;
constexpr size_t kMostFilesPerWave = 256;
/// Strided reads pass through scratch memory, and direct ones gain from being large. This holds
/// half a window, as one of two shards gives, with the rows that the window cuts.
constexpr int64_t kDirectScratchBytes = (kHugePageBytes / 2) + kWindowBytes;

class Execution {
 public:
  Execution(const Plan& plan, const ExecutionOptions& options, const Context& context)
      : plan_(plan),
        context_(context),
        options_(options),
        total_bytes_(plan.size_bytes()),
        pool_(context, [this] { context_.report_progress(done_bytes_, total_bytes_); }) {
    sizes_.largest_buffer = std::bit_floor<uint64_t>(pool_.buffer_share());
    sizes_.fixed_window = options.window_bytes;
  }

  void dry_execute() {
    for_each_wave([](const Output& /*output*/) { return Location(); },
                  [&](std::deque<OutputFile>& wave) { Schedule(wave, sizes_, pool_); });
  }

  ExecutionReport run(const Placer& place) {
    for_each_wave(place, [&](std::deque<OutputFile>& wave) {
      if (context_.has_remote_store() || !writes_anywhere(wave)) {
        StreamSchedule schedule(wave, sizes_, pool_, options_.on_created);
        write(wave, [&] { schedule.run(workers_, done_bytes_); });
      } else {
        has_direct_files_ = std::ranges::any_of(wave, &OutputFile::is_direct);
        if (has_direct_files_) pool_.expect_waiting();
        const Schedule schedule(wave, sizes_, pool_);
        write(wave, [&] {
          run_reads(schedule.tasks(workers_, done_bytes_), pool_,
                    {.bytes_per_worker = schedule.bytes_per_worker()});
        });
      }
    });
    reset_workers();
    tracker_.share_among(options_.processes);
    finish_checksums(tracker_, pool_, gatherers());
    report_.checked_bytes = tracker_.checked_bytes();
    report_.unchecked_bytes = tracker_.unchecked_bytes();
    return std::move(report_);
  }

 private:
  static bool writes_anywhere(const std::deque<OutputFile>& wave) {
    return wave[0].path().store().abilities().writes_anywhere;
  }

  std::function<Gatherer&(int)> gatherers() {
    return [this](int worker) -> Gatherer& { return workers_[worker].gatherer(); };
  }

  void for_each_wave(const Placer& place, const std::function<void(std::deque<OutputFile>&)>& act) {
    for (auto output = plan_.outputs.begin(); output != plan_.outputs.end();) {
      std::deque<OutputFile> wave;
      for (size_t entries = 0; output != plan_.outputs.end() && entries < kEntriesPerWave &&
                               wave.size() < kMostFilesPerWave;
           ++output) {
        entries += wave.emplace_back(place(*output), output->lay_out(), file_options(*output))
                       .entries()
                       .size();
      }
      act(wave);
    }
  }

  OutputFile::Options file_options(const Output& output) const {
    OutputFile::Options file{.sums_everything = options_.read_back,
                             .syncs = options_.sync || options_.read_back,
                             .only_compares = options_.only_compares};
    if (!output.original.empty()) file.most_permissions = status_of(output.original).permissions;
    return file;
  }

  /// Makes new workers. Each wave needs that, since workers point to sources that end with it.
  void reset_workers() {
    const int64_t scratch_bytes =
        sizes_.fixed_window > 0 ? std::max<int64_t>(sizes_.fixed_window, 16)
                                : std::min(has_direct_files_ ? kDirectScratchBytes : kWindowBytes,
                                           sizes_.largest_buffer);
    const int64_t open_files =
        std::clamp<int64_t>(open_file_limit() / 4 / pool_.most_threads(), 1, 8);
    workers_.clear();
    for (int i = 0; i < pool_.most_threads(); ++i) {
      workers_.emplace_back(context_.settings().checksums ? &tracker_ : nullptr, scratch_bytes,
                            open_files);
    }
  }

  /// Does all that comes before and after `move_bytes`.
  void write(std::deque<OutputFile>& wave, const std::function<void()>& move_bytes) {
    reset_workers();
    for (const OutputFile& file : wave) {
      for (const Entry& entry : file.entries()) replicas_.add(entry.tensor, entry.name);
    }
    append(report_.notes, replicas_.run(pool_, gatherers(), context_.settings().first_replica));

    const auto for_each_file = [&](const std::function<void(OutputFile&, Worker&)>& act) {
      pool_.run({std::ssize(wave), [&](int64_t i, int worker) { act(wave[i], workers_[worker]); }});
    };
    if (writes_anywhere(wave)) {
      for_each_file([&](OutputFile& file, Worker& /*worker*/) {
        if (file.create()) options_.on_created(file.path());
      });
      move_bytes();
      for (Worker& worker : workers_) worker.close_files();
      for_each_file([](OutputFile& file, Worker& /*worker*/) { file.finish(); });
    } else {
      move_bytes();
    }
    if (options_.read_back) {
      for_each_file([&](OutputFile& file, Worker& worker) {
        file.read_back(worker, [&] { pool_.throw_if_stopping(); });
      });
    }
    for (const OutputFile& file : wave) {
      if (file.was_kept()) report_.kept_files.push_back(file.path().string());
    }
  }

  const Plan& plan_;
  const Context& context_;
  const ExecutionOptions& options_;
  int64_t total_bytes_;
  std::atomic<int64_t> done_bytes_ = 0;
  WorkerPool pool_;
  BufferSizes sizes_;
  bool has_direct_files_ = false;
  ChecksumTracker tracker_;
  ReplicaChecks replicas_;
  std::deque<Worker> workers_;
  ExecutionReport report_;
};

}  // namespace

ExecutionReport execute(const Plan& plan, const Placer& place, const ExecutionOptions& options,
                        const Context& context) {
  return Execution(plan, options, context).run(place);
}

void dry_execute(const Plan& plan, const Context& context) {
  Execution(plan, {}, context).dry_execute();
}

}  // namespace reshard
