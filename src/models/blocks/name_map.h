// Renames tensors by a table that can be read in both directions.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace reshard {

/// In each name, a '#' stands for a number, and a '@' for "weight" or "bias".
class NameMap {
 public:
  NameMap(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs = {});
  void add(std::string_view left, std::string_view right);

  /// Gives the right name of the first pair whose left name matches.
  std::optional<std::string> forward(std::string_view name) const;
  /// Gives the left name of the first pair whose right name matches.
  std::optional<std::string> backward(std::string_view name) const;

 private:
  std::vector<std::pair<std::string, std::string>> pairs_;
};

}  // namespace reshard
