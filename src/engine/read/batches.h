// A thousand ranks cut a tensor into a thousand small pieces. Taken in the order of the tensors,
// each would cost an open and several reads. Taken in the order of the disk, neighbours share one.
#pragma once

#include "base/worker_pool.h"
#include "core/tensor.h"

namespace reshard {

/// Reading this many unwanted bytes costs about as much as one more system call.
inline constexpr int64_t kLargestSkippedGap = 8192;

/// Estimates the part of its file that a run reads. It is empty for a compressed stream.
Extent extent_of(const Run& run);

/// Calls `read(i)` for each of `extents`, which must be sorted. Small extents that lie close
/// together are fetched with one system call first, and `read` is then served from memory.
void read_in_batches(std::span<const Extent> extents, Buffer& buffer,
                     const std::function<void(size_t)>& read);

/// Opens the deferred tensors that `tensors` are made from, file by file. A damaged one stays
/// closed, and fails again when it is needed. A failed system call might not fail again, so its
/// error is thrown, or is passed to `on_failure` by one thread at a time.
void open_items(std::span<const Tensor> tensors, WorkerPool& pool,
                const std::function<void(const Error&)>& on_failure = {});

/// The same, but for items of remote files that are best fetched whole once their data are due.
void open_large_items(std::span<const Tensor> tensors, WorkerPool& pool,
                      const std::function<void(const Error&)>& on_failure = {});

/// Opens items that the caller has already found.
void open_listed(std::vector<Unopened> items, WorkerPool& pool);

}  // namespace reshard
