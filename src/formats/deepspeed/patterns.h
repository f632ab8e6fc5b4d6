// The regular expressions by which DeepSpeed's files and configs name parameters.
#pragma once

#include <regex>
#include <unordered_map>

#include "core/value.h"

namespace reshard::deepspeed {

/// A list of Python regular expressions, each of which matches at the start of a name.
class Patterns {
 public:
  Patterns() = default;
  /// The patterns are the items of a list or the keys of a dict. None counts as an empty list.
  explicit Patterns(Value collection);

  /// Throws Malformed if the pattern is not understood.
  void add(std::string_view pattern);
  /// The position in the list of a pattern that matches the name, if any does.
  std::optional<size_t> find(const std::string& name) const;
  bool match(const std::string& name) const { return find(name).has_value(); }
  /// Whether each pattern spells out one name, as those of AutoTP do.
  bool are_plain_names() const { return expressions_.empty() && !names_.empty(); }

 private:
  /// The patterns that spell out one name. A large model has thousands, too many to try in turn.
  std::unordered_map<std::string, size_t> names_;
  std::vector<std::pair<std::regex, size_t>> expressions_;
  size_t count_ = 0;
};

}  // namespace reshard::deepspeed
