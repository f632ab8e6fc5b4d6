// Patterns for the names of tensors, in which each '#' stands for a number.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace reshard::transformers {

/// Refers to the name that was matched.
struct Match {
  /// The digits for each '#'.
  std::vector<std::string_view> numbers;
  /// What follows the match. It is empty, or starts with a dot.
  std::string_view rest;
};

/// Matches a pattern against the first components of a name.
std::optional<Match> match_start(std::string_view pattern, std::string_view name);
/// Matches a pattern against all of a name.
std::optional<Match> match_whole(std::string_view pattern, std::string_view name);

/// Puts the numbers in the place of the first '#'s.
std::string filled(std::string_view pattern, std::span<const std::string_view> numbers);

/// Whether `name` is `path`, or lies below it. Nothing lies within an empty path.
inline bool is_within(std::string_view name, std::string_view path) {
  return !path.empty() && match_start(path, name).has_value();
}

}  // namespace reshard::transformers
