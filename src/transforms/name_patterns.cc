#include "transforms/name_patterns.h"

#include <algorithm>

#include "base/text.h"

namespace reshard {
namespace {

void require_short(OptionName option, std::string_view pattern) {
  constexpr size_t kLongestPattern = 4096;
  if (pattern.size() <= kLongestPattern) return;
  throw usage_error("{} has a pattern of {} bytes, and the limit is {}", option, pattern.size(),
                    kLongestPattern);
}

}  // namespace

PatternIndex::PatternIndex(OptionName option, std::span<const std::string_view> patterns,
                           std::string_view specials) {
  for (size_t i = 0; i < patterns.size(); ++i) {
    require_short(option, patterns[i]);
    if (patterns[i].find_first_of(specials) == std::string_view::npos) {
      plain_.emplace(patterns[i], i);
    } else {
      with_specials_.push_back(i);
    }
  }
  constexpr size_t kMostWithSpecials = 10'000;
  if (with_specials_.size() <= kMostWithSpecials) return;
  throw usage_error("{} has {} patterns with wildcards, and the limit is {}", option,
                    with_specials_.size(), kMostWithSpecials)
      .with_hint("whole names have no such limit");
}

std::vector<size_t> PatternIndex::candidates_for(std::string_view name) const {
  std::vector<size_t> positions = with_specials_;
  const auto [first, end] = plain_.equal_range(name);
  for (auto one = first; one != end; ++one) positions.push_back(one->second);
  if (first != end) std::ranges::sort(positions);
  return positions;
}

std::optional<std::string> renamed_by(const Renaming& renaming, std::string_view name) {
  const std::vector<std::string> from = split(renaming.from, '*');
  const std::vector<std::string> to = split(renaming.to, '*');
  if (from.size() == 1) return name == from[0] ? std::optional(renaming.to) : std::nullopt;
  if (!name.starts_with(from[0]) || !name.substr(from[0].size()).ends_with(from.back()))
    return std::nullopt;
  name = name.substr(from[0].size(), name.size() - from[0].size() - from.back().size());
  std::string result = to[0];
  for (size_t star = 1; star < from.size(); ++star) {
    const bool is_last = star + 1 == from.size();
    const size_t end = is_last ? name.size() : name.find(from[star]);
    if (end == std::string_view::npos) return std::nullopt;
    if (star < to.size()) result.append(name.substr(0, end)).append(to[star]);
    if (!is_last) name.remove_prefix(end + from[star].size());
  }
  return result;
}

void require_sound(const Renaming& renaming) {
  const auto& [from, to] = renaming;
  require_short(option::kRename, to);
  if (!from.empty() && !to.empty() && std::ranges::count(to, '*') <= std::ranges::count(from, '*'))
    return;
  throw usage_error("{} needs two names, and the second cannot have more '*' than the first",
                    option::kRename(std::pair(from, to)));
}

}  // namespace reshard
