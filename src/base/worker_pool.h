#pragma once

#include <atomic>

#include "base/context.h"

namespace reshard {

/// A parallel loop. `run` is called once for each step, in any order and on any worker.
struct Task {
  int64_t steps = 0;
  std::function<void(int64_t step, int worker)> run;
};

/// Runs tasks on threads, which live only as long as a call of `run`.
class WorkerPool {
 public:
  /// Unless the job sets a number of threads, the pool picks one for this machine. It then adds
  /// more while they mostly wait, so that slow storage has enough reads in flight. While workers
  /// run, `tick` is called now and then on the caller's thread, and may throw to stop them.
  explicit WorkerPool(const Context& context, std::function<void()> tick = [] {});

  const Context& context() const { return context_; }
  /// One worker's share of the job's buffers. With many threads it shrinks no further, as small
  /// buffers make small reads. Steps that fill it then run on fewer workers.
  int64_t buffer_share() const;
  /// The number of threads that the pool may grow to. Every `worker` index is below it.
  int most_threads() const { return most_threads_; }

  /// Runs all steps of the tasks. Each worker takes a task of its own while there is one, and then
  /// helps with the others. The first exception stops all workers and is rethrown here. A large
  /// `bytes_per_worker` lowers the number of workers, even if the job has asked for more.
  void run(std::span<const Task> tasks, int64_t bytes_per_worker = 0);
  void run(const Task& task, int64_t bytes_per_worker = 0) { run({&task, 1}, bytes_per_worker); }

  /// Says that the next steps will mostly wait for the storage, so that more threads start at once.
  void expect_waiting();

  /// Throws if the work is being stopped. A long step should call it now and then.
  void throw_if_stopping() const;

 private:
  const Context& context_;
  int threads_;
  int most_threads_;
  /// How many threads the last run has shown to be useful.
  int useful_threads_;
  std::function<void()> tick_;
  std::atomic<bool> stopping_ = false;
};

}  // namespace reshard
