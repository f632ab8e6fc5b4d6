// Reads tensors block by block in fixed memory, and passes each block to a function.
#pragma once

#include <mutex>

#include "base/worker_pool.h"
#include "engine/ranks/process_group.h"
#include "engine/read/gather.h"
#include "kernels/compare.h"

namespace reshard {

/// Every block starts at a multiple of this many elements.
inline constexpr int64_t kScanUnit = 65536;

class Scanner {
 public:
  /// One tensor, or two of the same shape, which are read side by side.
  using Item = std::vector<Tensor>;
  /// Receives the same range of each of an item's tensors. Many threads call it at once.
  using Visitor =
      std::function<void(size_t item, int64_t first_position, std::span<const Elements> blocks)>;

  /// If `on_error` is given, a scan reports to it what is damaged or unreadable, and goes on.
  explicit Scanner(const Context& context, std::function<void(const Error&)> on_error = {});

  void scan(std::span<const Item> items, const Visitor& visit);

  /// Compares each item's two tensors.
  std::vector<Difference> compare(std::span<const Item> items,
                                  const std::optional<Tolerance>& tolerance = {});

  /// Opens the deferred tensors that `tensors` are made from, which is quicker than one by one.
  void open(std::span<const Tensor> tensors);

  /// Reads the rest of every record with a CRC of which the process group has read a part.
  void finish_records(const ProcessGroup& processes = {});

  const ChecksumTracker& tracker() const { return tracker_; }

 private:
  /// How an item is best read.
  struct ReadPattern {
    /// The number of elements in a block, or zero if the item cannot be read.
    int64_t block_elements = 0;
    bool is_sequential = false;
    int64_t buffer_bytes = 0;
    /// Nonzero if the item's pieces are so small that it is read whole, in a batch with others.
    int64_t batch_bytes = 0;
  };
  /// Some elements of an item.
  struct Block {
    size_t item = 0;
    std::span<const Tensor> tensors;
    int64_t begin = 0;
    int64_t end = 0;
  };
  struct WorkerState {
    Gatherer gatherer;
    Buffer buffer;
  };

  int64_t largest_block_bytes() const { return pool_.buffer_share() / 2; }
  ReadPattern pattern_of(const Item& item) const;
  /// Opens the items, counts their bytes, and finds how each is best read.
  std::vector<ReadPattern> prepare(std::span<const Item> items);
  void read(std::span<const Block> blocks, WorkerState& worker, const Visitor& visit);
  void read_blocks(Block whole, const ReadPattern& pattern, int64_t step, WorkerState& worker,
                   const Visitor& visit);
  bool attempt(const std::function<void()>& action);
  void report(const Error& error);

  const Context& context_;
  std::function<void(const Error&)> on_error_;
  std::mutex error_mutex_;
  std::atomic<int64_t> done_bytes_ = 0;
  int64_t total_bytes_ = 0;
  WorkerPool pool_;
  ChecksumTracker tracker_;
};

}  // namespace reshard
