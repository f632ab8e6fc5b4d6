#include "base/worker_pool.h"

#include <latch>
#include <thread>

#include "storage/local_store.h"
#include "support/failures.h"

namespace reshard {
namespace {

[[noreturn]] void work_until_stopped(const WorkerPool& pool) {
  while (true) {
    pool.throw_if_stopping();
    std::this_thread::yield();
  }
}

TEST(WorkerPool, RunsEveryStepOnce) {
  for (const int threads : {1, 2, 7}) {
    std::vector<std::atomic<int>> runs(45);
    std::vector<Task> tasks;
    for (int64_t steps = 0, first = 0; steps < 10; first += steps++) {
      tasks.push_back({steps, [&, first](int64_t step, int worker) {
                         EXPECT_LT(worker, threads);
                         ++runs[first + step];
                       }});
    }
    WorkerPool(*make_context({.threads = threads})).run(tasks);
    for (const std::atomic<int>& count : runs) EXPECT_EQ(count, 1);
  }
}

TEST(WorkerPool, ReturnsWhenThereIsNothingToDo) {
  const auto context = make_context({.threads = 4});
  WorkerPool pool(*context);
  pool.run(std::span<const Task>());
  pool.run({0, [](int64_t /*step*/, int /*worker*/) { ADD_FAILURE(); }});
}

TEST(WorkerPool, ThrowsTheFailureAndNotTheCancellationsThatItCauses) {
  const auto context = make_context({.threads = 4});
  WorkerPool pool(*context);
  std::latch all_started(4);
  std::atomic<int> started = 0;
  const Task task{1000, [&](int64_t step, int /*worker*/) {
                    ++started;
                    all_started.arrive_and_wait();
                    if (step == 2) throw damaged("the cause");
                    work_until_stopped(pool);
                  }};
  EXPECT_TRUE(fails(ErrorKind::kDamaged, "the cause", [&] { pool.run(task); }));
  EXPECT_EQ(started, 4);
}

TEST(WorkerPool, ATickOnTheCallersThreadCanStopLongSteps) {
  const std::thread::id caller = std::this_thread::get_id();
  const auto context = make_context({.threads = 3});
  WorkerPool pool(*context, [&] {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    throw Error(ErrorKind::kCancelled, "interrupted");
  });
  const Task task{10, [&](int64_t /*step*/, int /*worker*/) { work_until_stopped(pool); }};
  EXPECT_TRUE(fails(ErrorKind::kCancelled, "interrupted", [&] { pool.run(task); }));
}

}  // namespace
}  // namespace reshard
