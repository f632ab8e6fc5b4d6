#include "engine/buffer.h"

#include <new>

namespace reshard {
namespace {

constexpr std::align_val_t kPageAlignment{4096};

}  // namespace

Bytes Buffer::take(int64_t size_bytes) {
  if (size_bytes > capacity_) {
    memory_.reset();
    capacity_ = 0;
    memory_.reset(static_cast<char*>(::operator new(size_bytes, kPageAlignment)));
    capacity_ = size_bytes;
  }
  return {memory_.get(), static_cast<size_t>(size_bytes)};
}

void Buffer::Free::operator()(char* memory) const { ::operator delete(memory, kPageAlignment); }

}  // namespace reshard
