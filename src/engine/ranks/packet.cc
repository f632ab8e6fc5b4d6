#include "engine/ranks/packet.h"

#include <array>
#include <bit>
#include <cstring>

namespace reshard {

Packet& Packet::put_number(int64_t number) {
  const auto field = std::bit_cast<std::array<char, sizeof number>>(number);
  bytes_.append(field.data(), field.size());
  return *this;
}

Packet& Packet::put_text(std::string_view text) {
  put_number(std::ssize(text));
  bytes_ += text;
  return *this;
}

Packet& Packet::put_texts(std::span<const std::string> texts) {
  put_number(std::ssize(texts));
  for (const std::string& text : texts) put_text(text);
  return *this;
}

Packet& Packet::put_error(const Error& error) {
  put_number(static_cast<int64_t>(error.kind())).put_text(error.message());
  put_text(error.file()).put_text(error.tensor()).put_number(static_cast<int64_t>(error.cause()));
  return put_texts(error.details()).put_text(error.hint());
}

std::string_view Packet::take(size_t size) {
  if (size > bytes_.size() - position_)
    throw Error(ErrorKind::kSystem, "another rank's message is cut short");
  position_ += size;
  return std::string_view(bytes_).substr(position_ - size, size);
}

int64_t Packet::take_number() {
  int64_t number = 0;
  std::memcpy(&number, take(sizeof number).data(), sizeof number);
  return number;
}

std::string Packet::take_text() { return std::string(take(take_number())); }

std::vector<std::string> Packet::take_texts() {
  std::vector<std::string> texts;
  for (int64_t left = take_number(); left > 0; --left) texts.push_back(take_text());
  return texts;
}

Error Packet::take_error() {
  const Error::Parts parts{static_cast<ErrorKind>(take_number()), take_text(), take_text(),
                           take_text(), static_cast<Cause>(take_number())};
  const Error error = Error(parts).with_details(take_texts());
  return error.with_hint(take_text());
}

}  // namespace reshard
