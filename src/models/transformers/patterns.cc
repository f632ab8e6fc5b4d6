#include "models/transformers/patterns.h"

#include <algorithm>

namespace reshard::transformers {

std::optional<Match> match_start(std::string_view pattern, std::string_view name) {
  // Most names do not match, so the numbers are only collected for one that does.
  const auto walk = [&](std::vector<std::string_view>* numbers) -> std::optional<size_t> {
    size_t at = 0;
    for (const char wanted : pattern) {
      const size_t start = at;
      while (wanted == '#' && at < name.size() && name[at] >= '0' && name[at] <= '9') ++at;
      if (wanted != '#' && at < name.size() && name[at] == wanted) ++at;
      if (at == start) return std::nullopt;
      if (wanted == '#' && numbers != nullptr) numbers->push_back(name.substr(start, at - start));
    }
    return at == name.size() || name[at] == '.' ? std::optional(at) : std::nullopt;
  };
  const std::optional<size_t> end = walk(nullptr);
  if (!end) return std::nullopt;
  Match match{.rest = name.substr(*end)};
  walk(&match.numbers);
  return match;
}

std::optional<Match> match_whole(std::string_view pattern, std::string_view name) {
  std::optional<Match> match = match_start(pattern, name);
  return match && match->rest.empty() ? match : std::nullopt;
}

std::string filled(std::string_view pattern, std::span<const std::string_view> numbers) {
  std::string name(pattern);
  for (const std::string_view number : numbers) {
    if (const size_t place = name.find('#'); place != std::string::npos)
      name.replace(place, 1, number);
  }
  return name;
}

}  // namespace reshard::transformers
