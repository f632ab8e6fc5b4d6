// The steps are cut into stretches whose input fits into a fixed buffer. While the workers are at
// one stretch, the next one is fetched into a second buffer.
#include "engine/read/fetch.h"

#include <condition_variable>
#include <deque>
#include <list>

#include "engine/read/batches.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

/// This bounds the memory that the plan of a stretch takes.
constexpr size_t kMostExtents = 100000;

/// The union of some extents, in which small gaps are filled.
class JoinedExtents {
 public:
  explicit JoinedExtents(int64_t largest_gap) : largest_gap_(largest_gap) {}

  void add(Extent extent) {
    auto next = extents_.lower_bound({extent.file, extent.begin, 0});
    if (next != extents_.begin() && are_close(*std::prev(next), extent)) --next;
    for (; next != extents_.end() && are_close(*next, extent); next = extents_.erase(next)) {
      size_bytes_ -= next->size_bytes();
      extent.begin = std::min(extent.begin, next->begin);
      extent.end = std::max(extent.end, next->end);
    }
    size_bytes_ += extent.size_bytes();
    extents_.insert(next, extent);
  }
  int64_t size_bytes() const { return size_bytes_; }

  /// Cuts the union into requests, in the order of the files.
  std::vector<Extent> requests() const {
    std::vector<Extent> requests;
    for (const Extent& extent : extents_) {
      const int64_t size =
          divide_up(extent.size_bytes(), divide_up(extent.size_bytes(), kRequestBytes));
      for (int64_t at = extent.begin; at < extent.end; at += size)
        requests.push_back({extent.file, at, std::min(at + size, extent.end)});
    }
    return requests;
  }

 private:
  bool are_close(const Extent& left, const Extent& right) const {
    return left.file == right.file && left.begin - right.end <= largest_gap_ &&
           right.begin - left.end <= largest_gap_;
  }

  int64_t largest_gap_;
  std::set<Extent> extents_;
  int64_t size_bytes_ = 0;
};

/// Runs requests in the order in which they were added, on a bounded number of threads. Those that
/// have not started when it is destroyed never do.
class RequestQueue {
 public:
  explicit RequestQueue(int most_threads) : most_threads_(most_threads) {}
  RequestQueue(const RequestQueue&) = delete;
  RequestQueue& operator=(const RequestQueue&) = delete;
  ~RequestQueue() {
    const std::scoped_lock lock(mutex_);
    waiting_.clear();
  }

  std::shared_future<void> add(const Extent& extent, Bytes into) {
    const std::scoped_lock lock(mutex_);
    if (std::ssize(threads_) < most_threads_)
      threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
    changed_.notify_one();
    return waiting_.emplace_back([extent, into] { fetch(extent, into); }).get_future();
  }

 private:
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !waiting_.empty(); })) {
      std::packaged_task<void()> request = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      request();
      lock.lock();
    }
  }

  int most_threads_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::packaged_task<void()>> waiting_;
  std::vector<std::jthread> threads_;
};

class Fetcher {
 public:
  Fetcher(ReadTask task, WorkerPool& pool, const FetchOptions& options)
      : task_(std::move(task)),
        pool_(pool),
        options_(options),
        queue_(budget_.requests_in_flight) {}

  void run() {
    start(stretches_[0], 0);
    for (size_t i = 0; stretches_.at(i).first_step < task_.task.steps; i = 1 - i) {
      const Stretch& current = stretches_.at(i);
      start(stretches_.at(1 - i), current.end_step);
      pool_.run(
          {current.end_step - current.first_step,
           [&](int64_t step, int worker) { task_.task.run(current.first_step + step, worker); }},
          options_.bytes_per_worker);
    }
  }

 private:
  struct Stretch {
    int64_t first_step = 0;
    int64_t end_step = 0;
    Buffer buffer;
    std::vector<std::shared_future<void>> requests;
    std::list<ReadAhead> read_aheads;
  };

  Reads reads_of(int64_t step) const {
    Reads reads;
    try {
      task_.foresee(step, reads);
    } catch (const Error&) {
      return {};  // The step will meet this itself, and knows what to do about it.
    } catch (const Malformed&) {
      return {};
    }
    for (const Unopened& one : reads.items) reads.extents.push_back(one.item);
    for (Extent& one : reads.extents) one.end = std::min(one.end, one.file->size_bytes());
    std::erase_if(reads.extents,
                  [](const Extent& one) { return !one.is_remote() || one.size_bytes() <= 0; });
    return reads;
  }

  JoinedExtents joined(std::span<const Extent> extents) const {
    JoinedExtents all(options_.largest_gap);
    for (const Extent& extent : extents) all.add(extent);
    return all;
  }

  /// The extents of a step that starts a stretch. If they are too much even for that, the step has
  /// to do with fewer whole items, or else fetches its input by itself.
  std::vector<Extent> first_extents(int64_t step) const {
    const auto fits = [&](const Reads& reads) {
      return joined(reads.extents).size_bytes() <= budget_.stretch_bytes;
    };
    Reads reads = reads_of(step);
    if (!fits(reads) && !reads.items.empty()) {
      open_listed(std::move(reads.items), pool_);
      reads = reads_of(step);
    }
    return fits(reads) ? std::move(reads.extents) : std::vector<Extent>();
  }

  /// Gives a stretch as many steps as fit. Returns their extents in the order of their use.
  std::vector<Extent> plan(Stretch& stretch) const {
    std::vector<Extent> extents = first_extents(stretch.end_step++);
    JoinedExtents all = joined(extents);
    for (; stretch.end_step < task_.task.steps && extents.size() < kMostExtents;
         ++stretch.end_step) {
      const Reads reads = reads_of(stretch.end_step);
      for (const Extent& extent : reads.extents) all.add(extent);
      if (all.size_bytes() > budget_.stretch_bytes) break;
      extents.insert(extents.end(), reads.extents.begin(), reads.extents.end());
    }
    return extents;
  }

  void start(Stretch& stretch, int64_t first_step) {
    // A request that no step has waited for may still be writing into the buffer.
    for (const auto& request : std::exchange(stretch.requests, {})) request.wait();
    stretch.read_aheads.clear();
    stretch.first_step = stretch.end_step = first_step;
    if (first_step == task_.task.steps) return;

    const std::vector<Extent> extents = plan(stretch);
    const JoinedExtents all = joined(extents);
    const std::vector<Extent> requests = all.requests();
    // A large buffer gets its full size at once, so that later stretches reuse its pages.
    Bytes memory = stretch.buffer.take(all.size_bytes() > kRequestBytes ? budget_.stretch_bytes
                                                                        : all.size_bytes());
    std::vector<bool> is_queued(requests.size());
    for (const Extent& extent : extents) {
      size_t i = std::ranges::upper_bound(requests, Extent{extent.file, extent.begin, INT64_MAX}) -
                 requests.begin() - 1;
      for (;
           i < requests.size() && requests[i].file == extent.file && requests[i].begin < extent.end;
           ++i) {
        if (is_queued[i]) continue;
        is_queued[i] = true;
        const Bytes place = memory.first(requests[i].size_bytes());
        memory = memory.subspan(place.size());
        stretch.requests.push_back(queue_.add(requests[i], place));
        stretch.read_aheads.emplace_back(requests[i], place, stretch.requests.back());
      }
    }
  }

  ReadTask task_;
  WorkerPool& pool_;
  FetchOptions options_;
  const RemoteBudget& budget_ = pool_.context().remote_budget();
  std::array<Stretch, 2> stretches_;
  /// This comes last, so that its threads end before the buffers do.
  RequestQueue queue_;
};

}  // namespace

void run_reads(std::vector<ReadTask> tasks, WorkerPool& pool, const FetchOptions& options) {
  if (options.is_remote) return Fetcher(one_after_another(std::move(tasks)), pool, options).run();
  std::vector<Task> plain;
  plain.reserve(tasks.size());
  for (ReadTask& one : std::exchange(tasks, {})) plain.push_back(std::move(one.task));
  pool.run(plain, options.bytes_per_worker);
}

}  // namespace reshard
