#include "base/worker_pool.h"

#include <sched.h>
#include <sys/resource.h>

#include <condition_variable>

#include "base/buffer.h"

namespace reshard {
namespace {

constexpr std::chrono::milliseconds kTickInterval{50};
/// The budget has room for no more workers than this.
constexpr int kMostThreads = 32;
/// This many requests at a time keep a local disk busy.
constexpr int kThreadsForDisk = 8;
/// The memory for the buffers of all workers.
constexpr int64_t kWorkersBudget = int64_t{32} << 20;

/// Hands out the steps of some tasks. Two threads that write one file wait for each other, so each
/// keeps to a task of its own. To let them do so until the end, the longest tasks go first.
class TaskQueue {
 public:
  TaskQueue(std::span<const Task> tasks, int threads)
      : tasks_(tasks), most_begun_(size_t{2} * threads), next_steps_(tasks.size()) {}

  void work(int worker, const WorkerPool& pool) {
    constexpr int kStepsPerTurn = 64;
    for (std::optional<size_t> task = take_turn({}); task; task = take_turn(task)) {
      for (int i = 0; i < kStepsPerTurn; ++i) {
        const int64_t step = next_steps_[*task]++;
        if (step >= tasks_[*task].steps) break;
        pool.throw_if_stopping();
        tasks_[*task].run(step, worker);
      }
    }
  }

 private:
  struct Begun {
    size_t task = 0;
    int workers = 0;
  };

  int64_t steps_left(size_t task) const { return tasks_[task].steps - next_steps_[task]; }

  std::optional<size_t> take_turn(std::optional<size_t> last) {
    const std::scoped_lock lock(mutex_);
    for (Begun& one : begun_) one.workers -= one.task == last ? 1 : 0;
    std::erase_if(begun_, [&](const Begun& one) { return steps_left(one.task) <= 0; });
    for (; begun_.size() < most_begun_ && next_task_ < tasks_.size(); ++next_task_) {
      if (tasks_[next_task_].steps > 0) begun_.push_back({next_task_});
    }
    const auto best = std::ranges::min_element(begun_, {}, [&](const Begun& one) {
      return std::pair(one.workers, -steps_left(one.task));
    });
    if (best == begun_.end()) return std::nullopt;
    ++best->workers;
    return best->task;
  }

  std::span<const Task> tasks_;
  size_t most_begun_;
  std::vector<std::atomic<int64_t>> next_steps_;
  std::mutex mutex_;
  std::vector<Begun> begun_;
  size_t next_task_ = 0;
};

int usable_cores() {
  // A job on a cluster is often confined to a few of the machine's cores.
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::thread::hardware_concurrency());
}

/// Finds out whether the workers wait for the storage, as opposed to computing or waiting for a
/// core. Only then would more threads help.
class IdleWatch {
 public:
  IdleWatch() { ::getrusage(RUSAGE_SELF, &usage_); }

  /// Judges the time since the last call. The process must have used under half of its cores, and
  /// its threads must have blocked more often than they were preempted.
  bool were_mostly_waiting(int workers) {
    const rusage before = usage_;
    ::getrusage(RUSAGE_SELF, &usage_);
    const auto since = std::exchange(time_, std::chrono::steady_clock::now());
    const int cores = std::min(workers, usable_cores());
    return 2 * (processor_time(usage_) - processor_time(before)) < cores * (time_ - since) &&
           usage_.ru_nvcsw - before.ru_nvcsw > usage_.ru_nivcsw - before.ru_nivcsw;
  }

 private:
  static std::chrono::microseconds processor_time(const rusage& usage) {
    return std::chrono::seconds(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           std::chrono::microseconds(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec);
  }

  rusage usage_{};
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

}  // namespace

// Even one core gains from two, as one waits.
WorkerPool::WorkerPool(const Context& context, std::function<void()> tick)
    : context_(context),
      threads_(context.settings().threads),
      most_threads_(threads_),
      tick_(std::move(tick)) {
  if (threads_ <= 0) {
    // Each worker holds a few file descriptors.
    most_threads_ = std::clamp(static_cast<int>(open_file_limit() / 8), 2, kMostThreads);
    threads_ = std::clamp(usable_cores(), 2, most_threads_);
  }
  useful_threads_ = threads_;
}

int64_t WorkerPool::buffer_share() const {
  return kBufferBudget / std::min(threads_, kThreadsForDisk);
}

void WorkerPool::expect_waiting() {
  useful_threads_ = std::clamp(kThreadsForDisk, useful_threads_, most_threads_);
}

void WorkerPool::run(std::span<const Task> tasks, int64_t bytes_per_worker) {
  int64_t steps = 0;
  for (const Task& task : tasks) steps += task.steps;
  const int64_t affordable = kWorkersBudget / std::max<int64_t>(bytes_per_worker, 1);
  const int64_t most_workers =
      std::min(steps, std::clamp<int64_t>(affordable, std::min(threads_, 2), most_threads_));

  TaskQueue queue(tasks, threads_);
  std::mutex mutex;
  std::condition_variable changed;
  int finished = 0;
  std::exception_ptr failure;
  const auto guarded = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (!failure) failure = std::current_exception();
      stopping_ = true;
    }
  };
  const auto work = [&](int worker) {
    guarded([&] { queue.work(worker, *this); });
    const std::scoped_lock lock(mutex);
    ++finished;
    changed.notify_one();
  };

  std::vector<std::jthread> threads;
  const auto start_workers = [&] {
    try {
      while (std::ssize(threads) < std::min<int64_t>(useful_threads_, most_workers))
        threads.emplace_back(work, static_cast<int>(threads.size()));
    } catch (const std::system_error&) {
      if (threads.empty()) throw;  // Under a limit on threads or memory, fewer will do.
    }
  };
  const auto all_finish_soon = [&] {
    std::unique_lock lock(mutex);
    return changed.wait_for(lock, kTickInterval, [&] { return finished == std::ssize(threads); });
  };
  guarded([&] {
    IdleWatch watch;
    for (start_workers(); !all_finish_soon(); start_workers()) {
      context_.throw_if_cancelled();
      tick_();
      if (watch.were_mostly_waiting(static_cast<int>(threads.size())))
        useful_threads_ = std::min(4 * useful_threads_, most_threads_);
    }
    context_.throw_if_cancelled();
    tick_();
  });
  threads.clear();
  if (failure) std::rethrow_exception(failure);
}

void WorkerPool::throw_if_stopping() const {
  if (stopping_) throw Error(ErrorKind::kCancelled, "stopped");
}

}  // namespace reshard
