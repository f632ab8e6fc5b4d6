#include "transforms/arithmetic/module_patterns.h"

#include <regex>

#include "base/error.h"
#include "base/text.h"
#include "state/expression_weight.h"

namespace reshard {

ModulePatterns::ModulePatterns(std::span<const std::string_view> patterns) {
  // Each name is tried against each form and each expression.
  constexpr int64_t kHeaviestList = 100'000;
  for (size_t i = 0; i < patterns.size(); ++i) {
    if (!add_name(patterns[i], i)) add_expression(patterns[i], i);
    if (weight_ > kHeaviestList)
      throw Malformed("its patterns are longer in all than the limit of {} characters",
                      kHeaviestList);
  }
}

bool ModulePatterns::add_name(std::string_view pattern, size_t position) {
  Form form{.is_whole_name = pattern.starts_with('^')};
  if (form.is_whole_name) pattern.remove_prefix(1);
  if (pattern.ends_with('$')) pattern.remove_suffix(1);
  std::string name;
  for (; !pattern.empty(); pattern.remove_prefix(1)) {
    if (pattern.starts_with("\\.") || pattern.starts_with("\\-")) {
      pattern.remove_prefix(1);
      form.mask += 'x';
    } else if (contains("\\^$*+?()[]{}|", pattern.substr(0, 1))) {
      return false;
    } else {
      form.mask += pattern[0] == '.' ? '.' : 'x';
    }
    name += pattern[0];
  }
  if (!names_.contains(form)) weight_ += std::ssize(name);
  names_[form].emplace(std::move(name), position);
  return true;
}

void ModulePatterns::add_expression(std::string_view pattern, size_t position) {
  // Even the shortest expression takes about as long as one of this length.
  constexpr int64_t kLeastWeight = 20;
  weight_ += std::max(kLeastWeight, expression_weight(pattern));
  try {
    // This mode never backtracks, so no pattern can take exponential time.
    const auto mode =
        std::regex::ECMAScript | std::regex::nosubs | std::regex_constants::__polynomial;
    const std::regex expression(formatted("(.*\\.)?({})", pattern), mode);
    expressions_.emplace_back(position, [expression](const std::string& name) {
      return std::regex_match(name, expression);
    });
  } catch (const std::regex_error&) {
    throw Malformed("'{}' is not a regular expression that can be read", pattern);
  }
}

std::optional<size_t> ModulePatterns::find(const std::string& name) const {
  std::optional<size_t> first;
  for (const auto& [form, positions] : names_) {
    if (form.mask.size() > name.size()) continue;
    const size_t start = name.size() - form.mask.size();
    if (start > 0 && (form.is_whole_name || name[start - 1] != '.')) continue;
    std::string masked = name.substr(start);
    for (size_t i = 0; i < masked.size(); ++i) {
      if (form.mask[i] == '.') masked[i] = '.';
    }
    if (const auto found = positions.find(masked); found != positions.end())
      first = std::min(first.value_or(SIZE_MAX), found->second);
  }
  constexpr size_t kLongestName = 256;
  for (const auto& [position, matches] : expressions_) {
    if (first && *first < position) break;
    if (name.size() > kLongestName)
      throw Malformed("a module's name is longer than the limit of {} characters", kLongestName);
    if (matches(name)) return position;
  }
  return first;
}

}  // namespace reshard
