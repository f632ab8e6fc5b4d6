// Runs slow calls ahead on other threads, and hands back their results in order. On a network file
// system every open is a round trip, so rank files are opened side by side.
#pragma once

#include <algorithm>
#include <exception>

#include "base/worker_pool.h"

namespace reshard {

/// Gives the results of `open(0)`, `open(1)` and so on, which it makes ahead on other threads. An
/// exception is thrown in its turn, so a job fails as it would on one thread.
template <typename T>
class Prefetcher {
 public:
  Prefetcher(const Context& context, size_t count, std::function<T(size_t)> open)
      : count_(count), open_(std::move(open)), pool_(context) {}

  T next() {
    if (count_ == 1) return open_(0);
    if (taken_ % kBatch == 0) fetch();
    Slot& slot = slots_.at(taken_++ % kBatch);
    if (slot.failure) std::rethrow_exception(slot.failure);
    return std::move(slot.result.value());
  }

 private:
  static constexpr size_t kBatch = 64;

  struct Slot {
    std::optional<T> result;
    std::exception_ptr failure;
  };

  void fetch() {
    slots_ = std::vector<Slot>(std::min(kBatch, count_ - taken_));
    pool_.run({std::ssize(slots_), [&](int64_t i, int /*worker*/) {
                 try {
                   slots_[i].result.emplace(open_(taken_ + i));
                 } catch (...) {
                   slots_[i].failure = std::current_exception();
                 }
               }});
  }

  size_t count_;
  std::function<T(size_t)> open_;
  size_t taken_ = 0;
  std::vector<Slot> slots_;
  WorkerPool pool_;
};

}  // namespace reshard
