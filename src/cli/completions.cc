// Completions for shells, made from the table of options.
#include "base/text.h"
#include "cli/arguments.h"

namespace reshard::cli {
namespace {

using Type = OptionValue::Type;

/// Gives a row for each flag of a command, with the flag as its name.
std::vector<OptionRow> flags_of(const Command& command) {
  std::vector<OptionRow> flags{{"--help", 0, {Type::kFlag}, "List the options"}};
  for (const OptionRow& row : command.options()) {
    for (const std::string& flag : row.flags())
      flags.emplace_back(row).name = replaced(flag, "!", "");
  }
  return flags;
}

/// Where nothing is offered, bash falls back on the names of files.
std::string for_bash() {
  std::string names;
  std::string of_values;
  std::string of_flags;
  for (const Command& command : all_commands()) {
    names += formatted(" {}", command.name);
    of_flags += formatted("    {}:*:-*) words='", command.name);
    for (const OptionRow& one : flags_of(command)) {
      of_flags += one.name + " ";
      if (!one.value.choices.empty())
        of_values += formatted("    {}:{}:*) words='{}' ;;\n", command.name, one.name,
                               join(one.value.choices, " "));
    }
    of_flags += "' ;;\n";
  }
  return formatted(R"sh(_reshard() {{
  local words=
  case "${{COMP_WORDS[1]}}:$3:$2" in
{}{}  esac
  if ((COMP_CWORD == 1)); then words='{}'; fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")
}}
complete -o default -F _reshard reshard
)sh",
                   of_values, of_flags, names);
}

std::string for_zsh() {
  std::string names;
  std::string cases;
  for (const Command& command : all_commands()) {
    names += " " + shell_quoted(formatted("{}:{}", command.name, command.description));
    cases += formatted("  {}) _arguments '*:path:_files'", command.name);
    for (const OptionRow& one : flags_of(command)) {
      const std::string action =
          one.value.type == Type::kPath ? "_files" : "(" + join(one.value.choices, " ") + ")";
      cases += " \\\n    " +
               shell_quoted(formatted("*{}[{}]{}", one.name, one.help,
                                      one.value.type != Type::kFlag ? ":value:" + action : ""));
    }
    cases += " ;;\n";
  }
  return formatted(R"sh(#compdef reshard
local -a commands=({} )
((CURRENT == 2)) && {{ _describe command commands; return }}
shift words; ((CURRENT--))
case $words[1] in
{}esac
)sh",
                   names, cases);
}

std::string for_fish() {
  std::string script;
  for (const Command& command : all_commands()) {
    script += formatted("complete -c reshard -n __fish_use_subcommand -f -a {} -d {}\n",
                        command.name, shell_quoted(command.description));
    for (const OptionRow& one : flags_of(command)) {
      const bool is_long = one.name.starts_with("--");
      const std::string value = one.value.type == Type::kPath
                                    ? " -r"
                                    : " -x -a " + shell_quoted(join(one.value.choices, " "));
      script += formatted("complete -c reshard -n '__fish_seen_subcommand_from {}' {} {}{} -d {}\n",
                          command.name, is_long ? "-l" : "-s", one.name.substr(is_long ? 2 : 1),
                          one.value.type != Type::kFlag ? value : "", shell_quoted(one.help));
    }
  }
  return script;
}

}  // namespace

std::string completions_for(const std::string& shell) {
  if (shell == "bash") return for_bash();
  if (shell == "zsh") return for_zsh();
  if (shell == "fish") return for_fish();
  throw usage_error("there are completions for bash, zsh and fish, but not for '{}'", shell);
}

}  // namespace reshard::cli
