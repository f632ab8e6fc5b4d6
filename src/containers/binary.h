// Little-endian fields in byte strings.
#pragma once

#include <cstring>
#include <string_view>

#include "base/error.h"

namespace reshard {

template <typename T>
T field_at(std::string_view bytes, size_t offset) {
  if (offset > bytes.size() || bytes.size() - offset < sizeof(T)) {
    throw Malformed("a header ends before its field at byte {}", offset);
  }
  T value;
  std::memcpy(&value, &bytes[offset], sizeof(T));
  return value;
}

template <typename T>
void append_field(std::string& bytes, std::integral auto value) {
  const auto field = static_cast<T>(value);
  bytes.resize(bytes.size() + sizeof(T));
  std::memcpy(&bytes[bytes.size() - sizeof(T)], &field, sizeof(T));
}

}  // namespace reshard
