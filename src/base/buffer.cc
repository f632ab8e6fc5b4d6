#include "base/buffer.h"

#include <sys/mman.h>

#include <new>

namespace reshard {
namespace {

constexpr std::align_val_t kPageAlignment{4096};
/// Larger buffers come straight from the system, since the allocator would keep them once freed.
constexpr int64_t kLargeBuffer = int64_t{256} << 10;

void* allocate_pages(int64_t size_bytes) {
  if (size_bytes <= kLargeBuffer) return ::operator new(size_bytes, kPageAlignment);
  void* memory =
      ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  // Only a hint, which saves most of the page faults.
  ::madvise(memory, size_bytes, MADV_HUGEPAGE);
  return memory;
}

}  // namespace

Bytes Buffer::take(int64_t size_bytes) {
  if (size_bytes > (memory_ ? memory_.get_deleter().capacity : 0)) {
    memory_.reset();
    memory_ = {static_cast<char*>(allocate_pages(size_bytes)), Free{size_bytes}};
  }
  return {memory_.get(), static_cast<size_t>(size_bytes)};
}

void Buffer::Free::operator()(char* memory) const {
  if (capacity > kLargeBuffer) {
    ::munmap(memory, capacity);
  } else {
    ::operator delete(memory, kPageAlignment);
  }
}

}  // namespace reshard
