#include "base/buffer.h"

#include <sys/mman.h>

#include <new>

namespace reshard {
namespace {

constexpr std::align_val_t kPageAlignment{4096};

}  // namespace

Bytes Buffer::take(int64_t size_bytes) {
  constexpr int64_t kLargeBuffer = int64_t{16} << 20;
  if (size_bytes > capacity_) {
    memory_.reset();
    capacity_ = 0;
    memory_.reset(static_cast<char*>(::operator new(size_bytes, kPageAlignment)));
    capacity_ = size_bytes;
    // Only a hint, which saves most of the page faults.
    if (size_bytes > kLargeBuffer) ::madvise(memory_.get(), size_bytes, MADV_HUGEPAGE);
  }
  return {memory_.get(), static_cast<size_t>(size_bytes)};
}

void Buffer::Free::operator()(char* memory) const { ::operator delete(memory, kPageAlignment); }

}  // namespace reshard
