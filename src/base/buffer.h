#pragma once

#include <memory>
#include <span>

namespace reshard {

/// The usual size of a read or write. It stays in a core's cache between the two.
inline constexpr int64_t kWindowBytes = int64_t{256} << 10;
/// The size of a direct read or write. It waits for the disk, and so must be larger.
inline constexpr int64_t kHugePageBytes = int64_t{2} << 20;
/// Reads of about this size are efficient, so windows and blocks grow until their pieces reach it.
inline constexpr int64_t kEfficientReadBytes = int64_t{32} << 10;
/// The memory that all threads of a job together may use for blocks of tensors.
inline constexpr int64_t kBufferBudget = int64_t{16} << 20;
/// About how much memory a decompressor needs for its own window.
inline constexpr int64_t kDecompressorBytes = int64_t{4} << 20;

/// The size of this system's pages, which is the unit of direct I/O.
int64_t page_bytes();

using Bytes = std::span<char>;

/// Uninitialized memory that grows on demand, so that what a job never needs is never resident.
class Buffer {
 public:
  /// Returns `size_bytes` of memory. It stays valid until the next call.
  Bytes take(int64_t size_bytes);

 private:
  struct Free {
    int64_t capacity;
    void operator()(char* memory) const;
  };
  std::unique_ptr<char, Free> memory_;
};

}  // namespace reshard
