// A remote store takes tens of milliseconds for each request. So the steps of a task say what they
// will read, and that is fetched ahead of them in large requests, many at a time.
#pragma once

#include "base/worker_pool.h"
#include "core/tensor.h"

namespace reshard {

/// What one step is expected to read. A wrong guess costs time, and never changes a result.
struct Reads {
  std::vector<Extent> extents;
  /// The items whose headers are still to be read. Each is fetched whole.
  std::vector<Unopened> items;

  void add(const Run& run);
  /// Adds the row-major elements `begin` to `end`.
  void add(const Tensor& tensor, int64_t begin, int64_t end);
};

/// A task that can tell what each of its steps will read. One that is never run with a remote store
/// may leave `foresee` empty.
struct ReadTask {
  Task task;
  std::function<void(int64_t step, Reads& reads)> foresee;
};

/// Makes one task that has all steps of the first task, then those of the second, and so on.
ReadTask one_after_another(std::vector<ReadTask> tasks);
/// Makes one task in which all tasks start together and end together.
ReadTask side_by_side(std::vector<ReadTask> tasks);

struct FetchOptions {
  /// If this is false, the tasks just run, in any order.
  bool is_remote = false;
  int64_t bytes_per_worker = 0;
  /// Two ranges of a file become one request if there are no more than this many bytes between
  /// them.
  int64_t largest_gap = int64_t{256} << 10;
};

/// Runs the tasks on the pool. With a remote store, all steps start in their order.
void run_reads(std::vector<ReadTask> tasks, WorkerPool& pool, const FetchOptions& options);

}  // namespace reshard
