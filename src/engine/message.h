// What the ranks of a team send each other. All run the same build, so there is no version.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/error.h"

namespace reshard {

/// Things are taken out in the order in which they were put in.
class Message {
 public:
  Message() = default;
  explicit Message(std::string bytes) : bytes_(std::move(bytes)) {}

  const std::string& bytes() const { return bytes_; }
  bool has_more() const { return position_ < bytes_.size(); }

  Message& put_number(int64_t number);
  Message& put_text(std::string_view text);
  Message& put_texts(std::span<const std::string> texts);
  Message& put_error(const Error& error);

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
