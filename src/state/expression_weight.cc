#include "state/expression_weight.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace reshard {
namespace {

constexpr int64_t kHeaviestExpression = 4096;

/// The length of the escape or the plain character at the start of `text`.
size_t length_of_letter(std::string_view text) {
  if (!text.starts_with('\\') || text.size() == 1) return 1;
  // std::regex takes \A and \Z for plain letters, and overflows on a long number such as \1111….
  if (std::isalnum(static_cast<uint8_t>(text[1])) != 0 && !contains("bBdDsSwW", text.substr(1, 1)))
    throw Malformed("{} is not read in a regular expression", text.substr(0, 2));
  return 2;
}

/// The length of the set, such as [a-z], at the start of `text`.
size_t length_of_set(std::string_view text) {
  const size_t first = text.starts_with("[^") ? 2 : 1;
  size_t at = first;
  for (; at < text.size() && text[at] != ']'; at += length_of_letter(text.substr(at))) {
    if (is_one_of(text.substr(at, 2), {"[:", "[.", "[="})) break;
  }
  if (at == first || at >= text.size() || text[at] != ']')
    throw Malformed("a set in a regular expression is not closed, or has a bracket in it");
  return at + 1;
}

/// The larger number in the count, such as {2,4}, at the start of `text`.
int64_t most_repetitions(std::string_view text) {
  int64_t most = 0;
  for (const std::string& number : split(text.substr(1, text.find('}') - 1), ',')) {
    if (!number.empty()) most = std::max(most, parse_count(number).value_or(kHeaviestExpression));
  }
  return std::min(most, kHeaviestExpression);
}

}  // namespace

int64_t expression_weight(std::string_view expression) {
  struct Group {
    int64_t weight_before;
    bool is_in_lookahead;
  };
  std::vector<Group> open;
  int64_t weight = 0;
  // The weight in front of the last thing that can be repeated.
  int64_t before_atom = 0;
  for (std::string_view rest = expression; !rest.empty();) {
    const size_t length = rest[0] == '[' ? length_of_set(rest) : length_of_letter(rest);
    if (rest[0] == '(') {
      const bool is_lookahead = rest.starts_with("(?=") || rest.starts_with("(?!");
      const bool is_within = !open.empty() && open.back().is_in_lookahead;
      if (is_lookahead && is_within)
        throw Malformed("a regular expression has a lookahead within a lookahead");
      open.push_back({weight, is_lookahead || is_within});
    } else if (rest[0] == ')') {
      if (open.empty()) throw Malformed("a regular expression closes a group that is not open");
      before_atom = open.back().weight_before;
      open.pop_back();
    } else if (rest[0] == '{') {
      weight += (weight - before_atom) * most_repetitions(rest);
      const size_t count_length = std::min(rest.find('}'), rest.size() - 1);
      weight += static_cast<int64_t>(count_length);
      rest.remove_prefix(count_length);
    } else if (!contains("*+?", rest.substr(0, 1))) {
      before_atom = weight;
    }
    weight += static_cast<int64_t>(length);
    if (weight > kHeaviestExpression) {
      throw Malformed(
          "with its repetitions written out, a regular expression is longer than the limit of {} "
          "characters",
          kHeaviestExpression);
    }
    rest.remove_prefix(length);
  }
  return weight;
}

}  // namespace reshard
