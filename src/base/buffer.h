#pragma once

#include <memory>
#include <span>

namespace reshard {

/// About what stays in a core's cache between being read and being written.
inline constexpr int64_t kWindowBytes = int64_t{256} << 10;
/// A window or a block grows until the pieces that it reads are about this long.
inline constexpr int64_t kWantedReadBytes = int64_t{32} << 10;
/// About what a decompressor keeps for its own window.
inline constexpr int64_t kDecompressorBytes = int64_t{4} << 20;

using Bytes = std::span<char>;

/// Uninitialized memory that grows on demand, so that what a job never needs is never resident.
class Buffer {
 public:
  Bytes take(int64_t size_bytes);

 private:
  struct Free {
    void operator()(char* memory) const;
  };
  std::unique_ptr<char, Free> memory_;
  int64_t capacity_ = 0;
};

}  // namespace reshard
