#include "base/text.h"

#include <fnmatch.h>
#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <random>

#include "base/formatted.h"

namespace reshard {
namespace {

constexpr std::string_view kDigits = "0123456789";

struct CodePoint {
  char32_t value = 0;
  size_t length = 0;  ///< Zero if the bytes are not UTF-8.
};

CodePoint first_code_point(std::string_view text) {
  rapidjson::MemoryStream stream(text.data(), text.size());
  unsigned value = 0;
  return rapidjson::UTF8<>::Decode(stream, &value) ? CodePoint{value, stream.Tell()} : CodePoint();
}

bool is_control(char32_t value) {
  return value < 0x20 || (value >= 0x7F && value <= 0x9F) || (value >= 0x2028 && value <= 0x202E) ||
         (value >= 0x2066 && value <= 0x2069);
}

std::string_view leading_digits(std::string_view text) {
  return text.substr(0, text.find_first_not_of(kDigits));
}

}  // namespace

bool is_utf8(std::string_view text) { return valid_utf8(text) == text; }

std::string valid_utf8(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = first_code_point(text).length;
    result += length > 0 ? text.substr(0, length) : "\uFFFD";
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const CodePoint point = first_code_point(text);
    if (point.length <= 1 && (point.length == 0 || is_control(point.value))) {
      result += formatted("\\x{:02x}", static_cast<uint8_t>(text[0]));
    } else if (is_control(point.value)) {
      result += formatted("\\u{:04x}", static_cast<uint32_t>(point.value));
    } else {
      result += text.substr(0, point.length);
    }
    text.remove_prefix(std::max<size_t>(point.length, 1));
  }
  return result;
}

std::string human_bytes(int64_t bytes) {
  if (bytes < 1000) return formatted("{} B", bytes);
  constexpr std::array kUnits{"kB", "MB", "GB", "TB", "PB", "EB"};
  double amount = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; amount >= 999.95; ++unit) amount /= 1000;
  return formatted("{:.1f} {}", amount, kUnits[unit]);
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  text = trimmed(text);
  double amount = 0;
  const auto [rest, failure] = std::from_chars(text.begin(), text.end(), amount);
  if (failure != std::errc()) return std::nullopt;
  const std::string unit = lowercase(trimmed({rest, text.end()}));
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const std::string_view tail = std::string_view(unit).substr(1);
    if (power == std::string_view::npos || !is_one_of(tail, {"", "b", "ib"})) return std::nullopt;
    for (size_t i = 0; i <= power; ++i) amount *= tail == "ib" ? 1024 : 1000;
  }
  if (amount >= 1 && amount < 9e18) return static_cast<int64_t>(amount);
  return std::nullopt;
}

std::optional<int64_t> parse_count(std::string_view text) {
  int64_t count = 0;
  if (leading_digits(text) != text) return std::nullopt;
  if (std::from_chars(text.begin(), text.end(), count).ec != std::errc()) return std::nullopt;
  return count;
}

std::string counted(int64_t count, std::string_view noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string abridged(std::span<const std::string> items, size_t most) {
  if (items.size() <= most) return join(items, ", ");
  return formatted("{} and {} more", join(items.first(most), ", "), items.size() - most);
}

std::string join(std::span<const std::string> items, std::string_view separator) {
  std::string result;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) result += separator;
    result += items[i];
  }
  return result;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t at = text.find(separator); at != std::string_view::npos; at = text.find(separator)) {
    parts.emplace_back(text.substr(0, at));
    text.remove_prefix(at + 1);
  }
  parts.emplace_back(text);
  return parts;
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kSpace = " \t\r\n";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

bool ends_in_component(std::string_view name, std::string_view suffix) {
  if (!name.ends_with(suffix)) return false;
  return name.size() == suffix.size() || name[name.size() - suffix.size() - 1] == '.';
}

std::optional<std::vector<int64_t>> match_numbered(std::string_view pattern,
                                                   std::string_view text) {
  std::vector<int64_t> numbers;
  for (const char expected : pattern) {
    if (expected == '#') {
      const std::string_view digits = leading_digits(text);
      const std::optional<int64_t> number = parse_count(digits);
      if (!number) return std::nullopt;
      numbers.push_back(*number);
      text.remove_prefix(digits.size());
    } else if (text.starts_with(expected)) {
      text.remove_prefix(1);
    } else {
      return std::nullopt;
    }
  }
  if (!text.empty()) return std::nullopt;
  return numbers;
}

std::string replaced(std::string_view text, std::string_view part, std::string_view by) {
  std::string result(text);
  if (const size_t at = text.find(part); at != std::string::npos)
    result.replace(at, part.size(), by);
  return result;
}

bool matches_glob(const std::string& pattern, const std::string& text) {
  // Most names already lack the last plain part of a pattern, which is much quicker to look for.
  std::string_view plain = pattern;
  const bool is_at_end = !plain.ends_with('*');
  if (!is_at_end) plain.remove_suffix(1);
  const auto is_special = [](char letter) {
    return letter == '*' || letter == '?' || letter == ']' || letter == '\\';
  };
  plain.remove_prefix(std::find_if(plain.rbegin(), plain.rend(), is_special).base() -
                      plain.begin());
  return (is_at_end ? text.ends_with(plain) : contains(text, plain)) &&
         fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
}

std::string without_numbers(std::string_view text) {
  std::string pattern;
  for (const char letter : text) {
    if (letter < '0' || letter > '9') {
      pattern += letter;
    } else if (!pattern.ends_with('#')) {
      pattern += '#';
    }
  }
  return pattern;
}

std::string shell_quoted(std::string_view text) {
  const auto is_plain = [](char letter) {
    return std::isalnum(static_cast<uint8_t>(letter)) != 0 || contains("_-./=:,+@", {&letter, 1});
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  return "'" + join(split(text, '\''), R"('\'')") + "'";
}

std::string random_name() {
  std::random_device random;
  return formatted("{:08x}{:08x}", random(), random());
}

bool natural_less(std::string_view left, std::string_view right) {
  while (!left.empty() && !right.empty()) {
    const size_t left_digits = leading_digits(left).size();
    const size_t right_digits = leading_digits(right).size();
    const bool both_numbers = left_digits > 0 && right_digits > 0;
    if (both_numbers && left_digits != right_digits) return left_digits < right_digits;
    const size_t length = both_numbers ? left_digits : 1;
    if (left.substr(0, length) != right.substr(0, length)) return left < right;
    left.remove_prefix(length);
    right.remove_prefix(length);
  }
  return left.size() < right.size();
}

}  // namespace reshard
