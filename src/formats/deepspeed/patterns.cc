#include "formats/deepspeed/patterns.h"

#include <cctype>

#include "base/text.h"
#include "state/expression_weight.h"

namespace reshard::deepspeed {
namespace {

#ifdef __GLIBCXX__
// Without backtracking, no pattern from a file can take for ever.
constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto kSyntax = std::regex::ECMAScript;
#endif

/// Undoes Python's f"^{re.escape(name)}$". Unset for any other pattern.
std::optional<std::string> name_in(std::string_view pattern) {
  if (!pattern.starts_with('^') || !pattern.ends_with('$')) return std::nullopt;
  std::string name;
  bool is_escaped = false;
  for (const char letter : pattern.substr(1, pattern.size() - 2)) {
    if (is_escaped ? std::isalnum(static_cast<unsigned char>(letter)) != 0
                   : contains(".^$*+?{}[]|()", {&letter, 1}))
      return std::nullopt;
    is_escaped = !is_escaped && letter == '\\';
    if (!is_escaped) name += letter;
  }
  return is_escaped ? std::nullopt : std::optional(name);
}

}  // namespace

Patterns::Patterns(Value collection) {
  if (collection.is_mapping()) {
    for (const Pair& pair : collection.pairs()) add(pair.key.text());
  } else if (!collection.is_none()) {
    for (const Value pattern : collection.items()) add(pattern.text());
  }
}

void Patterns::add(std::string_view pattern) {
  constexpr size_t kLongestPattern = 1024;
  try {
    if (pattern.size() > kLongestPattern)
      throw std::regex_error(std::regex_constants::error_complexity);
    if (const std::optional<std::string> name = name_in(pattern)) {
      names_.emplace(*name, count_++);
    } else {
      expression_weight(pattern);  // Refuses one that would take too long.
      expressions_.emplace_back(std::regex(std::string(pattern), kSyntax), count_++);
    }
  } catch (const std::regex_error&) {
    throw Malformed("the pattern '{}' for its parameters' names is not understood", pattern);
  }
}

std::optional<size_t> Patterns::find(const std::string& name) const {
  if (const auto plain = names_.find(name); plain != names_.end()) return plain->second;
  for (const auto& [expression, position] : expressions_) {
    if (std::regex_search(name, expression, std::regex_constants::match_continuous))
      return position;
  }
  return std::nullopt;
}

}  // namespace reshard::deepspeed
