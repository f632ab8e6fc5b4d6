#pragma once

#include <memory>

#include "core/source.h"

namespace reshard {

/// About what stays in a core's cache between being read and being written.
inline constexpr int64_t kWindowBytes = int64_t{256} << 10;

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
