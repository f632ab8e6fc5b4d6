// What the ranks of a job send each other. All run the same build, so the format has no version.
#pragma once

#include "base/error.h"

namespace reshard {

/// A serialized message. Fields must be taken in the order in which they were put.
class Packet {
 public:
  Packet() = default;
  explicit Packet(std::string bytes) : bytes_(std::move(bytes)) {}

  const std::string& bytes() const { return bytes_; }
  bool has_more() const { return position_ < bytes_.size(); }

  Packet& put_number(int64_t number);
  Packet& put_text(std::string_view text);
  Packet& put_texts(std::span<const std::string> texts);
  Packet& put_error(const Error& error);

  int64_t take_number();
  std::string take_text();
  std::vector<std::string> take_texts();
  Error take_error();

 private:
  std::string_view take(size_t size);

  std::string bytes_;
  size_t position_ = 0;
};

}  // namespace reshard
