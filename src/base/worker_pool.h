// The thread pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>

#include "base/context.h"

namespace reshard {

/// Independent steps, made on demand from their number.
struct Task {
  int64_t steps = 0;
  std::function<void(int64_t step, int worker)> run;
};

class WorkerPool {
 public:
  /// Unless the job has a number of threads, the pool picks one for this machine. It then adds more
  /// while they only wait, so that slow storage has enough reads in flight. While workers run,
  /// `tick` is called now and then on the caller's thread. It may throw to stop them.
  explicit WorkerPool(const Context& context, std::function<void()> tick = [] {});

  /// The number that it starts with.
  int threads() const { return threads_; }
  /// Workers are numbered below this.
  int most_threads() const { return most_threads_; }

  /// Each worker takes a task of its own while there is one, and then helps with the others.
  /// The first exception stops them all and is thrown here.
  /// The more memory that each needs, the fewer run, even if the caller has asked for more.
  void run(std::span<const Task> tasks, int64_t bytes_per_worker = 0);
  void run(const Task& task, int64_t bytes_per_worker = 0) { run({&task, 1}, bytes_per_worker); }

  /// For long steps to call: throws if the work is being stopped.
  void throw_if_stopping() const;

 private:
  const Context& context_;
  int threads_;
  int most_threads_;
  /// What the last run has shown to be of use.
  int wanted_threads_;
  std::function<void()> tick_;
  std::atomic<bool> stopping_ = false;
};

}  // namespace reshard
