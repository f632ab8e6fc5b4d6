// The two things that reading a pickle keeps beside its stack: its place, and its memo.
#pragma once

#include <array>
#include <cstring>

#include "containers/pickle/opcodes.h"
#include "containers/pickle/pickle.h"

namespace reshard {

/// A position in a pickle's bytes. Reading past their end throws PickleCutShort.
class PickleCursor {
 public:
  explicit PickleCursor(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(size_t size) {
    if (size > rest_.size()) throw PickleCutShort();
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }
  template <typename T>
  T read() {
    T value;
    const std::string_view bytes = take(sizeof(T));
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }
  /// Steps past `opcode` if it is next.
  bool accept(Opcode opcode) {
    const bool is_next = !rest_.empty() && rest_.front() == static_cast<char>(opcode);
    if (is_next) rest_.remove_prefix(1);
    return is_next;
  }

 private:
  std::string_view rest_;
};

/// The values that a pickle can refer back to. They lie in pages, so unset entries cost little.
class PickleMemo {
 public:
  /// The value at `index`, or None if it was never set.
  Value get(size_t index) const {
    const size_t page = index / kPageSize;
    return page < pages_.size() && pages_[page] ? (*pages_[page])[index % kPageSize] : Value();
  }
  void set(size_t index, Value value) {
    const size_t page = index / kPageSize;
    if (page >= pages_.size()) pages_.resize(page + 1);
    if (!pages_[page]) pages_[page] = std::make_unique<Page>();
    Value& entry = (*pages_[page])[index % kPageSize];
    if (!entry.is_none()) ++revision_;
    entry = value;
  }
  /// Changes whenever an entry is replaced.
  size_t revision() const { return revision_; }

 private:
  static constexpr size_t kPageSize = 64;
  using Page = std::array<Value, kPageSize>;

  std::vector<std::unique_ptr<Page>> pages_;
  size_t revision_ = 0;
};

/// Decodes a Python long of at most eight bytes, which is little-endian two's complement.
inline int64_t long_from(std::string_view bytes) {
  int64_t number = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

}  // namespace reshard
