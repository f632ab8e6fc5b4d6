// Runs the formulas of computed tensors, and fetches what they ask for.
#pragma once

#include <deque>

#include "core/computation.h"
#include "engine/read/gather.h"

namespace reshard {

/// It belongs to one Gatherer, and so to one thread.
class Evaluator final : private Operands {
 public:
  Evaluator(ChecksumTracker* tracker, int64_t scratch_bytes)
      : gatherer_(tracker, scratch_bytes), scratch_bytes_(scratch_bytes) {}

  /// Fills `into` with the bytes of a computed source from `offset` on.
  void evaluate(const Source& source, int64_t offset, Bytes into);

 private:
  void read_into(size_t operand, int64_t begin, int64_t end, void* target) override;
  const void* read_bytes(size_t operand, int64_t begin, int64_t end) override;
  const void* cached_bytes(size_t operand, int64_t begin, int64_t end) override;
  /// Lets go of the cached ranges that were used longest ago, but never of the last `needed`.
  void trim_cache(size_t needed);

  Gatherer gatherer_;
  int64_t scratch_bytes_;
  const Computation* computation_ = nullptr;
  /// One buffer for each operand, and one for a result whose place is not aligned.
  std::vector<Buffer> buffers_;
  Buffer aligned_;
  /// The cached ranges that this thread keeps alive, with the latest last.
  std::deque<std::shared_ptr<OperandCache::Entry>> held_;
  /// How many of those the running formula has asked for.
  size_t asked_for_ = 0;
};

}  // namespace reshard
