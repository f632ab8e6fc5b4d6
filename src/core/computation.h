// How the elements of a computed tensor are worked out from those of its operands.
#pragma once

#include <map>
#include <mutex>

#include "core/tensor.h"

namespace reshard {

/// Fetches elements for a formula. Operands go by their positions, and ranges are in row-major
/// order. All memory is aligned for its elements.
class Operands {
 public:
  virtual ~Operands() = default;

  virtual void read_into(size_t operand, int64_t begin, int64_t end, void* target) = 0;

  /// The elements stay valid until the next `read` of the same operand.
  template <typename Element>
  const Element* read(size_t operand, int64_t begin, int64_t end) {
    return static_cast<const Element*>(read_bytes(operand, begin, end));
  }
  /// This is for a range that many calls of the formula need. Threads share one copy of it, which
  /// is freed once they have moved on. The elements stay valid until the formula returns.
  template <typename Element>
  const Element* cached(size_t operand, int64_t begin, int64_t end) {
    return static_cast<const Element*>(cached_bytes(operand, begin, end));
  }

 private:
  virtual const void* read_bytes(size_t operand, int64_t begin, int64_t end) = 0;
  virtual const void* cached_bytes(size_t operand, int64_t begin, int64_t end) = 0;
};

/// The ranges of a computation's operands that some thread still holds.
class OperandCache {
 public:
  struct Entry {
    /// Whoever finds the entry unfilled fills it, while the others wait.
    std::mutex mutex;
    bool is_filled = false;
    Buffer buffer;
    int64_t size_bytes = 0;
  };

  std::shared_ptr<Entry> find_or_add(size_t operand, int64_t begin, int64_t end);

 private:
  std::mutex mutex_;
  std::map<std::tuple<size_t, int64_t, int64_t>, std::weak_ptr<Entry>> entries_;
};

struct Computation {
  DType dtype;
  std::vector<Tensor> operands;
  Formula formula;
  /// Whether each element needs only the operands' elements in the same place.
  bool is_elementwise = false;
  int64_t cached_bytes = 0;
  std::unique_ptr<OperandCache> cache = std::make_unique<OperandCache>();
};

}  // namespace reshard
