// Parses the command line.
#pragma once

#include "options/table.h"

namespace reshard::cli {

struct Command {
  Verb verb;
  const char* name;
  const char* description;
  /// The name and the help of each path that it takes.
  std::vector<std::pair<const char*, const char*>> paths;
  const char* examples;

  /// Those of the table, and those that only say how to print the result.
  std::vector<OptionRow> options() const;
};

std::vector<Command> all_commands();

/// Fills `request` as far as it gets, and throws for a bad command line. If all that was asked for
/// is some text, such as the help, it returns that.
std::optional<std::string> parse_arguments(int argc, const char* const* argv, Request& request);

/// The speller for the command line.
std::string spell_as_flag(const Option& option);

}  // namespace reshard::cli
