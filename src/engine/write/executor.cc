#include "engine/write/executor.h"

#include <bit>
#include <deque>

#include "engine/read/read_into.h"
#include "engine/read/replicas.h"
#include "engine/write/output_file.h"
#include "engine/write/schedule.h"

namespace reshard {
namespace {

/// Outputs are taken in waves of about this many entries, to bound what their headers occupy.
constexpr size_t kEntriesPerWave = 20000;

class Execution {
 public:
  Execution(const Plan& plan, const ExecutionOptions& options, const Context& context)
      : plan_(plan),
        context_(context),
        options_(options),
        total_bytes_(plan.size_bytes()),
        pool_(context, [this] { context_.report_progress(done_bytes_, total_bytes_); }) {
    sizes_.largest_buffer = std::bit_floor<uint64_t>(
        std::max<int64_t>(context_.buffer_budget() / pool_.threads(), 4096));
    sizes_.fixed_window = options.window_bytes;
  }

  void dry_execute() {
    for_each_wave([](const Output& /*output*/) { return Location(); },
                  [&](std::deque<OutputFile>& wave) { Schedule(wave, sizes_, pool_); });
  }

  ExecutionReport run(const Placer& place) {
    const auto gatherer_of = [&](int worker) -> Gatherer& { return workers_[worker].gatherer(); };
    for_each_wave(place, [&](std::deque<OutputFile>& wave) {
      const Schedule schedule(wave, sizes_, pool_);
      reset_workers();
      for (const OutputFile& file : wave) {
        for (const Entry& entry : file.entries()) replicas_.add(entry.tensor, entry.name);
      }
      append(report_.notes, replicas_.run(pool_, gatherer_of, context_.settings().first_replica));
      write(wave, schedule);
    });
    reset_workers();
    tracker_.share_among(options_.processes);
    finish_checksums(tracker_, pool_, gatherer_of);
    report_.checked_bytes = tracker_.checked_bytes();
    report_.unchecked_bytes = tracker_.unchecked_bytes();
    return std::move(report_);
  }

 private:
  void for_each_wave(const Placer& place, const std::function<void(std::deque<OutputFile>&)>& act) {
    for (auto output = plan_.outputs.begin(); output != plan_.outputs.end();) {
      std::deque<OutputFile> wave;
      for (size_t entries = 0; output != plan_.outputs.end() && entries < kEntriesPerWave;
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
    const int64_t scratch_bytes = sizes_.fixed_window > 0
                                      ? std::max<int64_t>(sizes_.fixed_window, 16)
                                      : std::min(kWindowBytes, sizes_.largest_buffer);
    const int64_t open_files =
        std::clamp<int64_t>(open_file_limit() / 4 / pool_.most_threads(), 1, 8);
    workers_.clear();
    for (int i = 0; i < pool_.most_threads(); ++i) {
      workers_.emplace_back(context_.settings().checksums ? &tracker_ : nullptr, scratch_bytes,
                            open_files);
    }
  }

  void write(std::deque<OutputFile>& wave, const Schedule& schedule) {
    const auto for_each_file = [&](const std::function<void(OutputFile&, Worker&)>& act) {
      pool_.run({std::ssize(wave), [&](int64_t i, int worker) { act(wave[i], workers_[worker]); }});
    };
    const auto on_written = [&](int64_t size_bytes) {
      done_bytes_ += size_bytes;
      pool_.throw_if_stopping();
    };
    if (options_.only_compares || wave[0].path().store().abilities().writes_anywhere) {
      for_each_file([&](OutputFile& file, Worker& /*worker*/) {
        if (file.create()) options_.on_created(file.path());
      });
      pool_.run(schedule.tasks(workers_, done_bytes_), schedule.bytes_per_worker());
      for (Worker& worker : workers_) worker.close_files();
      for_each_file([](OutputFile& file, Worker& /*worker*/) { file.finish(); });
    } else {
      for_each_file([&](OutputFile& file, Worker& worker) {
        file.write_in_order(worker, on_written);
        options_.on_created(file.path());
      });
    }
    if (options_.read_back)
      for_each_file([&](OutputFile& file, Worker& worker) {
        file.read_back(worker, [&] { on_written(0); });
      });
    report_.kept_files += std::ranges::count_if(wave, &OutputFile::was_kept);
  }

  const Plan& plan_;
  const Context& context_;
  const ExecutionOptions& options_;
  int64_t total_bytes_;
  std::atomic<int64_t> done_bytes_ = 0;
  WorkerPool pool_;
  BufferSizes sizes_;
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
