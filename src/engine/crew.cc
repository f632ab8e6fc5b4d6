#include "engine/crew.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/error.h"
#include "engine/os.h"

namespace reshard {
namespace {

constexpr std::chrono::milliseconds kTickInterval{50};

/// Hands out the steps of some chores.
class Roster {
 public:
  explicit Roster(std::span<const Chore> chores) : chores_(chores), next_steps_(chores.size()) {}

  void work(int worker, const Crew& crew) {
    for (size_t chore = next_chore_++; chore < chores_.size(); chore = next_chore_++) {
      finish(chore, worker, crew);
    }
    for (size_t chore = chores_.size(); chore-- > 0;) finish(chore, worker, crew);
  }

 private:
  void finish(size_t chore, int worker, const Crew& crew) {
    std::atomic<int64_t>& next = next_steps_[chore];
    for (int64_t step = next++; step < chores_[chore].steps; step = next++) {
      crew.throw_if_stopping();
      chores_[chore].run(step, worker);
    }
  }

  std::span<const Chore> chores_;
  std::atomic<size_t> next_chore_ = 0;
  std::vector<std::atomic<int64_t>> next_steps_;
};

}  // namespace

// Past a few threads the storage is the limit. Even one core gains from two, as one waits.
Crew::Crew(int threads, std::function<void()> tick)
    : threads_(threads > 0 ? threads : std::clamp(usable_cores(), 2, 8)), tick_(std::move(tick)) {}

void Crew::run(std::span<const Chore> chores) {
  int64_t steps = 0;
  for (const Chore& chore : chores) steps += chore.steps;
  const auto workers = static_cast<int>(std::min<int64_t>(threads_, steps));

  Roster roster(chores);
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
    guarded([&] { roster.work(worker, *this); });
    const std::scoped_lock lock(mutex);
    ++finished;
    changed.notify_one();
  };
  const auto all_finish_soon = [&] {
    std::unique_lock lock(mutex);
    return changed.wait_for(lock, kTickInterval, [&] { return finished == workers; });
  };

  {
    std::vector<std::jthread> threads;
    guarded([&] {
      for (int worker = 0; worker < workers; ++worker) threads.emplace_back(work, worker);
      while (!all_finish_soon()) tick_();
      tick_();
    });
  }
  if (failure) std::rethrow_exception(failure);
}

void Crew::throw_if_stopping() const {
  if (stopping_) throw Error(ErrorKind::kCancelled, "stopped");
}

}  // namespace reshard
