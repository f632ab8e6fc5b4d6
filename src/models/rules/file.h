// The file that --rules takes and `inspect --rules` prints. docs/rules.md has its format.
#pragma once

#include "base/location.h"
#include "core/partition.h"

namespace reshard {

struct RulesFile {
  std::vector<Rule> rules;
  /// The number of tensor ranks, for files that neither record it nor show it in their shapes.
  std::optional<int64_t> tensor_ranks;
};

RulesFile read_rules_file(const Location& path);

/// Gives the text of a rules file. It has only the patterns that decide for one of `names`, and it
/// lists the names that no pattern matches.
std::string rules_file_for(std::span<const Rule> rules, std::span<const std::string> names,
                           std::optional<int64_t> tensor_ranks);

}  // namespace reshard
