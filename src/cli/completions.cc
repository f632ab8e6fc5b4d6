// Completions for shells, made from the table of options.
#include "base/text.h"
#include "cli/arguments.h"

namespace reshard::cli {
namespace {

/// One flag of a command.
struct Completion {
  std::string flag;
  std::string help;
  bool takes_value = false;
  bool takes_path = false;
  /// The values to offer, with spaces between them.
  std::string choices;
};

struct CommandCompletions {
  std::string name;
  std::string description;
  std::vector<Completion> flags;
};

std::vector<CommandCompletions> all_completions() {
  std::vector<CommandCompletions> all;
  for (const Command& command : all_commands()) {
    std::vector<Completion> flags{{"--help", "List the options"}};
    for (const OptionRow& row : command.options()) {
      const OptionValue& value = row.value;
      for (const std::string& flag : row.flags()) {
        flags.push_back({replaced(flag, "!", ""), row.help, value.type != OptionValue::Type::kFlag,
                         value.type == OptionValue::Type::kPath, join(value.choices, " ")});
      }
    }
    all.push_back({command.name, command.description, flags});
  }
  all.push_back({"completions", "Print the completions for a shell"});
  return all;
}

/// Where nothing is offered, bash falls back on the names of files.
std::string for_bash() {
  std::string names;
  std::string of_values;
  std::string of_flags;
  for (const auto& [name, description, flags] : all_completions()) {
    names += " " + name;
    of_flags += formatted("    {}:*:-*) words='", name);
    for (const Completion& one : flags) {
      of_flags += one.flag + " ";
      if (!one.choices.empty())
        of_values += formatted("    {}:{}:*) words='{}' ;;\n", name, one.flag, one.choices);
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
  for (const auto& [name, description, flags] : all_completions()) {
    names += " " + shell_quoted(name + ":" + description);
    cases += formatted("  {}) _arguments '*:path:_files'", name);
    for (const Completion& one : flags) {
      const std::string action = one.takes_path ? "_files" : "(" + one.choices + ")";
      cases += " \\\n    " + shell_quoted(formatted("*{}[{}]{}", one.flag, one.help,
                                                    one.takes_value ? ":value:" + action : ""));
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
  for (const auto& [name, description, flags] : all_completions()) {
    script += formatted("complete -c reshard -n __fish_use_subcommand -f -a {} -d {}\n", name,
                        shell_quoted(description));
    for (const Completion& one : flags) {
      const bool is_long = one.flag.starts_with("--");
      const std::string value = one.takes_path ? " -r" : " -x -a " + shell_quoted(one.choices);
      script += formatted("complete -c reshard -n '__fish_seen_subcommand_from {}' {} {}{} -d {}\n",
                          name, is_long ? "-l" : "-s", one.flag.substr(is_long ? 2 : 1),
                          one.takes_value ? value : "", shell_quoted(one.help));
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
