#include "engine/read/batches.h"

#include "storage/input_file.h"

namespace reshard {
namespace {

/// A larger extent is not batched, since a read of its own is cheaper than a second copy.
constexpr int64_t kLargestBatched = int64_t{32} << 10;
constexpr size_t kMostItemsPerStep = 1024;

bool is_small(const Extent& extent) {
  return extent.file != nullptr && extent.end - extent.begin <= kLargestBatched;
}

bool can_join(const Extent& batch, const Extent& next) {
  return is_small(next) && next.file == batch.file &&
         next.begin - batch.end <= kLargestSkippedGap && next.end - batch.begin <= kWindowBytes;
}

}  // namespace

void read_in_batches(std::span<const Extent> extents, Buffer& buffer,
                     const std::function<void(size_t)>& read) {
  for (size_t first = 0; first < extents.size();) {
    Extent batch = extents[first];
    size_t end = first + 1;
    for (; end < extents.size() && is_small(extents[first]) && can_join(batch, extents[end]); ++end)
      batch.end = std::max(batch.end, extents[end].end);
    std::optional<ReadAhead> ahead;
    if (end - first > 1) ahead.emplace(batch, buffer.take(kWindowBytes));
    for (; first < end; ++first) read(first);
  }
}

void open_items(std::span<const Tensor> tensors, WorkerPool& pool,
                const std::function<void(const Error&)>& on_failure) {
  std::mutex mutex;
  const auto attempt = [&](const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kSystem) return;
      if (!on_failure) throw;
      const std::scoped_lock lock(mutex);
      on_failure(error);
    } catch (const Malformed&) {
      return;
    }
  };

  std::vector<std::vector<Unopened>> found(pool.most_threads());
  pool.run({std::ssize(tensors), [&](int64_t i, int worker) {
              const Dims& shape = tensors[i].shape();
              const Placement place{.strides = dense_strides(shape), .unopened = &found[worker]};
              attempt([&] { tensors[i].visit_runs(Box::whole(shape), place, [](const Run&) {}); });
            }});
  std::vector<Unopened> all;
  for (const std::vector<Unopened>& some : std::exchange(found, {}))
    all.insert(all.end(), some.begin(), some.end());
  std::ranges::sort(all, {}, &Unopened::item);

  // A step has small items of one file, or one large item.
  std::vector<std::span<const Unopened>> steps;
  for (const Unopened& one : all) {
    const bool joins = !steps.empty() && steps.back().size() < kMostItemsPerStep &&
                       steps.back()[0].item.file == one.item.file && is_small(one.item);
    if (!joins) steps.emplace_back(&one, 0);
    steps.back() = {steps.back().data(), steps.back().size() + 1};
  }
  std::vector<Buffer> buffers(pool.most_threads());
  pool.run({std::ssize(steps), [&](int64_t step, int worker) {
              std::vector<Extent> extents(steps[step].size());
              std::ranges::transform(steps[step], extents.begin(), &Unopened::item);
              const auto open = [&](size_t i) { attempt([&] { steps[step][i].recipe->open(); }); };
              attempt([&] { read_in_batches(extents, buffers[worker], open); });
            }});
}

}  // namespace reshard
