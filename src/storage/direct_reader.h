// Reads local files past the page cache, so that a large job does not evict what others keep there.
#pragma once

#include <mutex>
#include <semaphore>
#include <vector>

#include "base/buffer.h"

namespace reshard {

/// The size of this system's pages, which is the unit of direct I/O.
int64_t page_bytes();

/// Whether some of a range would have to come from the disk. False if the system does not tell,
/// which needs Linux 6.5, and a file that the user owns or may write.
bool is_known_to_be_uncached(int descriptor, int64_t offset, int64_t size_bytes);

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
