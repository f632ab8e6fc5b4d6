// Reads local files past the page cache, so that a large job does not evict what others keep there.
#pragma once

#include <mutex>
#include <semaphore>
#include <vector>

#include "base/buffer.h"

namespace reshard {

/// Whether more than an eighth of a file would have to come from the disk. False if the system does
/// not tell, which needs Linux 6.5, and a file that the user owns or may write.
bool is_cold(int descriptor, int64_t size_bytes);

/// O_DIRECT reads only whole pages, so the bytes pass through a buffer. All threads of a job share
/// a few of those.
class DirectReader {
 public:
  /// Fills the front of `into` from a descriptor that has O_DIRECT, and returns the number of
  /// bytes. If that is short, an ordinary read of the rest will either work or say why not.
  size_t read(int descriptor, int64_t offset, Bytes into);

 private:
  static constexpr int kBuffers = 8;

  std::counting_semaphore<kBuffers> available_{kBuffers};
  std::mutex mutex_;
  std::vector<Buffer> spare_;
};

}  // namespace reshard
