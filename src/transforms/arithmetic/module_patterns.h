// The regular expressions by which an adapter_config.json names modules.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace reshard {

/// A list of patterns. As in peft, each must match a whole name, or all of it after a dot.
class ModulePatterns {
 public:
  ModulePatterns() = default;
  /// Throws Malformed if a pattern cannot be read, or if they exceed a limit.
  explicit ModulePatterns(std::span<const std::string_view> patterns);

  /// The position in the list of the first pattern that matches the name, if any does.
  std::optional<size_t> find(const std::string& name) const;

 private:
  /// Most patterns spell out a name, and there may be one for each module. Their dots match any
  /// character, so those with dots in the same places have one form, and share a look-up.
  struct Form {
    /// It has a dot for each character that is free, and an 'x' for each other.
    std::string mask;
    bool is_whole_name = false;

    auto operator<=>(const Form&) const = default;
  };

  /// Returns false unless the pattern spells out a name.
  bool add_name(std::string_view pattern, size_t position);
  void add_expression(std::string_view pattern, size_t position);

  std::map<Form, std::unordered_map<std::string, size_t>> names_;
  std::vector<std::pair<size_t, std::function<bool(const std::string&)>>> expressions_;
  int64_t weight_ = 0;
};

}  // namespace reshard
