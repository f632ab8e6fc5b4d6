#include "engine/read/batches.h"

#include "engine/read/fetch.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

/// A larger extent is not batched, since a read of its own is cheaper than a second copy.
constexpr int64_t kLargestBatched = int64_t{32} << 10;
/// A zip record's position is that of its header, which is seldom longer than this.
constexpr int64_t kUsualHeaderBytes = 256;
/// The headers of an item lie within this many bytes of its two ends.
constexpr int64_t kItemEndBytes = 2048;
constexpr size_t kMostItemsPerStep = 1024;

bool is_small(const Extent& extent) {
  return extent.file != nullptr && extent.end - extent.begin <= kLargestBatched;
}

bool can_join(const Extent& batch, const Extent& next) {
  return is_small(next) && next.file == batch.file &&
         next.begin - batch.end <= kLargestSkippedGap && next.end - batch.begin <= kWindowBytes;
}

int64_t data_bytes_of(const Unopened& one) {
  return numel_of(one.recipe->shape()) * width_of(one.recipe->dtype());
}

/// Whether an item is a plain zip around its data. Any other is no larger than those.
bool is_plain_zip(const Unopened& one) { return one.item.size_bytes() > data_bytes_of(one); }

void foresee_headers(std::span<const Unopened> items, Reads& reads) {
  for (const Unopened& one : items) {
    const auto [file, begin, end] = one.item;
    if (is_small(one.item)) {
      reads.extents.push_back(one.item);
    } else if (is_plain_zip(one)) {
      reads.extents.push_back({file, begin, begin + kItemEndBytes});
      reads.extents.push_back({file, end - kItemEndBytes, end});
    }
  }
}

class ItemOpener {
 public:
  ItemOpener(WorkerPool& pool, std::function<void(const Error&)> on_failure)
      : pool_(pool), on_failure_(std::move(on_failure)) {}

  /// Lists the closed items of the tensors, once for each use.
  std::vector<Unopened> find(std::span<const Tensor> tensors) {
    std::vector<std::vector<Unopened>> found(pool_.most_threads());
    pool_.run({std::ssize(tensors), [&](int64_t i, int worker) {
                 if (!tensors[i].recipe().involves_deferred()) return;
                 const Dims& shape = tensors[i].shape();
                 const Placement place{.strides = dense_strides(shape), .unopened = &found[worker]};
                 attempt(
                     [&] { tensors[i].visit_runs(Box::whole(shape), place, [](const Run&) {}); });
               }});
    std::vector<Unopened> all;
    for (std::vector<Unopened>& some : found) append(all, std::move(some));
    return all;
  }

  void open(std::vector<Unopened> all) {
    std::ranges::sort(all, {}, &Unopened::item);
    // A step has small items of one file, or one large item.
    std::vector<std::span<const Unopened>> steps;
    for (const Unopened& one : all) {
      const bool joins = !steps.empty() && steps.back().size() < kMostItemsPerStep &&
                         steps.back()[0].item.file == one.item.file && is_small(one.item);
      if (!joins) steps.emplace_back(&one, 0);
      steps.back() = {steps.back().data(), steps.back().size() + 1};
    }
    std::vector<Buffer> buffers(pool_.most_threads());
    const auto open_step = [&](int64_t step, int worker) {
      const auto open_one = [&](size_t i) { attempt([&] { steps[step][i].recipe->open(); }); };
      attempt([&] {
        read_in_batches(mapped(steps[step], &Unopened::item), buffers[worker], open_one);
      });
    };
    run_reads({{{std::ssize(steps), open_step},
                [&](int64_t step, Reads& reads) { foresee_headers(steps[step], reads); }}},
              pool_,
              {.is_remote = std::ranges::any_of(all, &Extent::is_remote, &Unopened::item),
               .largest_gap = 2 * kLargestSkippedGap});
  }

 private:
  void attempt(const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kSystem) return;
      if (!on_failure_) throw;
      const std::scoped_lock lock(mutex_);
      on_failure_(error);
    } catch (const Malformed&) {
      return;
    }
  }

  WorkerPool& pool_;
  std::function<void(const Error&)> on_failure_;
  std::mutex mutex_;
};

}  // namespace

Extent extent_of(const Run& run) {
  if (run.source->is_sequential()) return {};
  if (const Extent item = run.source->item_at(run.source_offset); item.file != nullptr) return item;
  const auto [file, offset] = run.source->file_position();
  return {file, offset + run.source_offset, offset + run.source_end() + kUsualHeaderBytes};
}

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
  ItemOpener opener(pool, on_failure);
  opener.open(opener.find(tensors));
}

void open_large_items(std::span<const Tensor> tensors, WorkerPool& pool,
                      const std::function<void(const Error&)>& on_failure) {
  ItemOpener opener(pool, on_failure);
  std::vector<Unopened> items = opener.find(tensors);
  std::unordered_map<const Recipe*, int64_t> wanted_bytes;
  for (const Unopened& one : items) {
    if (one.item.is_remote()) wanted_bytes[one.recipe] += one.wanted_bytes;
  }
  std::erase_if(items, [&](const Unopened& one) {
    return one.item.is_remote() && one.wanted_bytes > 0 && is_plain_zip(one) &&
           one.item.size_bytes() <= kRequestBytes &&
           (is_small(one.item) || 2 * wanted_bytes[one.recipe] >= data_bytes_of(one));
  });
  opener.open(std::move(items));
}

void open_listed(std::vector<Unopened> items, WorkerPool& pool) {
  ItemOpener(pool, {}).open(std::move(items));
}

}  // namespace reshard
