#include "base/message.h"

#include "base/text.h"
#include "base/vectors.h"

namespace reshard {

std::string spell_as_field(const Option& option) {
  const std::string& field = option.field;
  const Option::Value& value = option.value;
  if (const auto* flag = std::get_if<bool>(&value)) return formatted("{} = {}", field, *flag);
  if (const auto* count = std::get_if<int64_t>(&value)) return formatted("{} = {}", field, *count);
  // Some fields are enums or structs, so text is given as a description and not as an expression.
  if (const auto* text = std::get_if<std::string>(&value))
    return formatted("{} ({})", field, *text);
  if (const auto* texts = std::get_if<std::vector<std::string>>(&value))
    return formatted("{} ({})", field, join(*texts, ", "));
  if (const auto* pair = std::get_if<std::pair<std::string, std::string>>(&value))
    return formatted("{} ({} for {})", field, pair->second, pair->first);
  return field;
}

Message::Message(const char* text) : text_(text) {}

Message::Message(std::string text) : text_(std::move(text)) {}

Message::Message(Option option) : options_{{0, std::move(option)}} {}

Message::Message(const Message&) = default;
Message::Message(Message&&) noexcept = default;
Message& Message::operator=(const Message&) = default;
Message& Message::operator=(Message&&) noexcept = default;
Message::~Message() = default;

Message& Message::operator+=(const Message& other) {
  for (const auto& [position, option] : other.options_)
    options_.emplace_back(text_.size() + position, option);
  text_ += other.text_;
  return *this;
}

std::vector<Option> Message::options() const {
  return mapped(options_, [](const auto& placed) { return placed.second; });
}

std::string Message::spelled(Speller speller) const {
  std::string text;
  size_t done = 0;
  for (const auto& [position, option] : options_) {
    text += text_.substr(done, position - done) + speller(option);
    done = position;
  }
  return text + text_.substr(done);
}

Message compose(fmt::string_view format, std::span<const Message> parts) {
  std::string_view rest(format.data(), format.size());
  Message whole;
  for (const Message& part : parts) {
    const size_t field = rest.find("{}");
    whole += std::string(rest.substr(0, field)) + part;
    rest.remove_prefix(field + 2);
  }
  return whole + std::string(rest);
}

}  // namespace reshard
