#include "engine/crew.h"

#include <latch>
#include <thread>

#include "support/failures.h"

namespace reshard {
namespace {

void no_tick() {}

[[noreturn]] void work_until_stopped(const Crew& crew) {
  while (true) {
    crew.throw_if_stopping();
    std::this_thread::yield();
  }
}

TEST(Crew, RunsEveryStepOnce) {
  for (const int threads : {1, 2, 7}) {
    std::vector<std::atomic<int>> runs(45);
    std::vector<Chore> chores;
    for (int64_t steps = 0, first = 0; steps < 10; first += steps++) {
      chores.push_back({steps, [&, first](int64_t step, int worker) {
                          EXPECT_LT(worker, threads);
                          ++runs[first + step];
                        }});
    }
    Crew(threads, no_tick).run(chores);
    for (const std::atomic<int>& count : runs) EXPECT_EQ(count, 1);
  }
}

TEST(Crew, ReturnsWhenThereIsNothingToDo) {
  Crew crew(4, no_tick);
  crew.run(std::span<const Chore>());
  crew.run({0, [](int64_t /*step*/, int /*worker*/) { ADD_FAILURE(); }});
}

TEST(Crew, ThrowsTheFailureAndNotTheCancellationsThatItCauses) {
  Crew crew(4, no_tick);
  std::latch all_started(4);
  std::atomic<int> started = 0;
  const Chore chore{1000, [&](int64_t step, int /*worker*/) {
                      ++started;
                      all_started.arrive_and_wait();
                      if (step == 2) throw damaged("the cause");
                      work_until_stopped(crew);
                    }};
  EXPECT_TRUE(fails(ErrorKind::kDamaged, "the cause", [&] { crew.run(chore); }));
  EXPECT_EQ(started, 4);
}

TEST(Crew, ATickOnTheCallersThreadCanStopLongSteps) {
  const std::thread::id caller = std::this_thread::get_id();
  Crew crew(3, [&] {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    throw Error(ErrorKind::kCancelled, "interrupted");
  });
  const Chore chore{10, [&](int64_t /*step*/, int /*worker*/) { work_until_stopped(crew); }};
  EXPECT_TRUE(fails(ErrorKind::kCancelled, "interrupted", [&] { crew.run(chore); }));
}

}  // namespace
}  // namespace reshard
