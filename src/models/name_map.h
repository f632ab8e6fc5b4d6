// Renames by a table that reads in both directions.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

namespace reshard {

class NameMap {
 public:
  /// In a name, each '#' stands for a number, and a '@' for "weight" or "bias".
  NameMap(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs);

  /// From left to right, by the first pair that matches.
  std::optional<std::string> forward(std::string_view name) const;
  std::optional<std::string> backward(std::string_view name) const;

 private:
  std::vector<std::pair<std::string, std::string>> pairs_;
};

}  // namespace reshard
