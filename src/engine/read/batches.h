// A thousand ranks cut a tensor into a thousand small pieces. Taken in the order of the tensors,
// each would cost an open and several reads. Taken in the order of the disk, neighbours share one.
#pragma once

#include <functional>
#include <span>

#include "base/buffer.h"
#include "base/error.h"
#include "base/worker_pool.h"
#include "core/tensor.h"

namespace reshard {

/// Reading this many unwanted bytes costs about as much as one more system call.
inline constexpr int64_t kLargestSkippedGap = 8192;

/// Calls `read(i)` for each of `extents`, which are sorted. What it reads within a small one comes
/// from a single read for that and its neighbours.
void read_in_batches(std::span<const Extent> extents, Buffer& buffer,
                     const std::function<void(size_t)>& read);

/// Opens the items that `tensors` are made from, file by file. A damaged one is left as it is, to
/// fail again where it is needed. A failed read may not, so it is thrown, or else given to
/// `on_failure` by one thread at a time.
void open_items(std::span<const Tensor> tensors, WorkerPool& pool,
                const std::function<void(const Error&)>& on_failure = {});

}  // namespace reshard
