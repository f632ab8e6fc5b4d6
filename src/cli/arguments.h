// Parses the command line.
#pragma once

#include "options/table.h"

namespace reshard::cli {

/// One subcommand, such as `reshard merge`.
struct Command {
  Verb verb;
  const char* name;
  const char* description;
  /// The name and the help of each path that it takes.
  std::vector<std::pair<const char*, const char*>> paths;
  /// The end of its help text. A test runs every example.
  const char* examples;

  /// The verb's options from the table, and those that only say how to print the result.
  std::vector<OptionRow> options() const;
};

std::vector<Command> all_commands();

/// Parses the command line into `request`. If the user only asked for some text, such as the help,
/// it returns that text. It throws for a bad command line, and leaves `request` partly filled.
std::optional<std::string> parse_arguments(int argc, const char* const* argv, Request& request);

/// The completion script for "bash", "zsh" or "fish". Throws for any other shell.
std::string completions_for(const std::string& shell);

/// Writes an option as a flag, with its value, for messages on the command line.
std::string spell_as_flag(const Option& option);

}  // namespace reshard::cli
