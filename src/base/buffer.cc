#include "base/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>

namespace reshard {
namespace {

/// Larger buffers come straight from the system, since the allocator would keep them once freed.
constexpr int64_t kLargeBuffer = int64_t{256} << 10;

/// Only a whole window may be written directly, and so needs to start on a page. glibc cannot reuse
/// a freed block for an aligned one of the same size, so aligning all would make the heap grow.
std::align_val_t alignment_for(int64_t size_bytes) {
  return std::align_val_t{size_bytes < kWindowBytes ? alignof(std::max_align_t) : 4096};
}

/// Linux gives huge pages only to a mapping whose size is a multiple of theirs.
size_t mapped_bytes(int64_t size_bytes) {
  return (size_bytes + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
}

void* allocate_pages(int64_t size_bytes) {
  if (size_bytes <= kLargeBuffer) return ::operator new(size_bytes, alignment_for(size_bytes));
  void* memory = ::mmap(nullptr, mapped_bytes(size_bytes), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  // Huge pages save most of the page faults, and double the speed of direct I/O. The part that is
  // left over gets small pages, so that no more is resident than was asked for.
  const size_t whole_bytes = size_bytes / kHugePageBytes * kHugePageBytes;
  ::madvise(memory, whole_bytes, MADV_HUGEPAGE);
  ::madvise(static_cast<char*>(memory) + whole_bytes, mapped_bytes(size_bytes) - whole_bytes,
            MADV_NOHUGEPAGE);
  return memory;
}

}  // namespace

int64_t page_bytes() { return ::sysconf(_SC_PAGESIZE); }

Bytes Buffer::take(int64_t size_bytes) {
  if (size_bytes > (memory_ ? memory_.get_deleter().capacity : 0)) {
    memory_.reset();
    memory_ = {static_cast<char*>(allocate_pages(size_bytes)), Free{size_bytes}};
  }
  return {memory_.get(), static_cast<size_t>(size_bytes)};
}

void Buffer::Free::operator()(char* memory) const {
  if (capacity > kLargeBuffer) {
    ::munmap(memory, mapped_bytes(capacity));
  } else {
    ::operator delete(memory, alignment_for(capacity));
  }
}

}  // namespace reshard
