#include "cli/arguments.h"

#include <CLI/CLI.hpp>

#include "base/text.h"

namespace reshard::cli {
namespace {

constexpr const char* kExamples = R"(Examples:
  reshard inspect run/checkpoint-500
  reshard merge run/checkpoint-500 merged --dtype bf16
  reshard convert run/checkpoint-500 model --to hf --like base-model
  reshard verify run/checkpoint-500
  reshard diff run/checkpoint-500 model
  reshard merge-weights run/checkpoint-500/pytorch_model_fsdp_0 merged

`reshard COMMAND --help` lists a command's options. The exit status is 0; 1 if verify finds damage
or diff a difference; 2 for any error.)";

constexpr const char* kCompletionsExamples = R"(Example:
  reshard completions bash > ~/.local/share/bash-completion/completions/reshard)";

/// Prints the help without the "{false}" that CLI11 puts behind a flag such as --no-sync.
class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_option_name(const CLI::Option* option, bool is_positional) const override {
    return replaced(CLI::Formatter::make_option_name(option, is_positional), "{false}", "");
  }
};

/// Adds the --rules of `inspect`. With a file it means what it does for the other commands. Without
/// one it asks for the rules to be printed.
void add_inspect_rules(CLI::App& app, const OptionRow& row, Request& request) {
  const CLI::callback_t take = [&request](const CLI::results_t& texts) {
    for (const std::string& text : texts) {
      if (text.empty())
        request.get<InspectOptions>().with_rules = true;
      else
        request.get<SourceOptions>().rules = text;
    }
    return true;
  };
  app.add_option("--rules", take, row.help)
      ->option_text("[FILE]")
      ->type_size(0, 1)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  app.get_option("CHECKPOINT")->required(false);
}

/// In `inspect --rules CHECKPOINT`, the option has taken the checkpoint's path. This gives it back.
void require_inspected(Request& request) {
  Path& rules = request.get<SourceOptions>().rules;
  if (!request.paths[0].empty()) return;
  if (rules.empty())
    throw usage_error("CHECKPOINT is required").with_hint("see `reshard inspect --help`");
  request.paths[0] = std::exchange(rules, {});
  request.get<InspectOptions>().with_rules = true;
}

void add_option(CLI::App& app, const OptionRow& row, Request& request) {
  using Type = OptionValue::Type;
  const std::string flags = join(row.flags(), ",");
  if (row.value.type == Type::kFlag) {
    // A flag that only has a negative form is an ordinary one to CLI11.
    const bool is_negated = flags.starts_with('!');
    const auto take = [row, is_negated, &request](int64_t count) {
      row.set(request, (count > 0) != is_negated ? "true" : "false");
    };
    app.add_flag_function(is_negated ? join(split(flags, '!'), "") : flags, take, row.help);
    return;
  }
  // The value is not bound to a vector, since CLI11 would then read the glob "[ab]" as a list.
  const CLI::callback_t take = [row, &request](const CLI::results_t& texts) {
    for (const std::string& text : texts) row.set(request, text);
    return true;
  };
  const bool repeats = row.value.type == Type::kTexts || row.value.type == Type::kDTypes ||
                       row.value.type == Type::kRenamings;
  app.add_option(flags, take, repeats ? row.help + "; may be repeated" : row.help)
      ->type_name(row.value.placeholder)
      ->multi_option_policy(repeats ? CLI::MultiOptionPolicy::TakeAll
                                    : CLI::MultiOptionPolicy::Throw);
}

/// Adds a hidden argument for each further path that the command line has room for. An argument
/// that takes a list would not do, since CLI11 reads a path such as "[a]" as a list itself.
void add_path_list(CLI::App& app, const Command& command, int most, Request& request) {
  const CLI::callback_t take = [&request](const CLI::results_t& texts) {
    append(request.further_paths, texts);
    return true;
  };
  for (const auto& [name, help] : command.paths)
    app.add_option(name, take, help)->required()->type_name("");
  for (int i = 0; i < most; ++i) app.add_option(formatted("path{}", i), take)->group("");
}

void add_command(CLI::App& parent, const Command& command, int argc, Request& request) {
  CLI::App& app = *parent.add_subcommand(command.name, command.description);
  app.footer(command.examples)->callback([&request, verb = command.verb] { request.verb = verb; });
  if (command.verb == Verb::kAverage) {
    constexpr int kUsualWords = 5;  // reshard average A B OUT
    add_path_list(app, command, argc - kUsualWords, request);
  } else {
    for (size_t i = 0; i < command.paths.size(); ++i)
      app.add_option(command.paths[i].first, request.paths.at(i), command.paths[i].second)
          ->required()
          ->type_name("");
  }
  for (const OptionRow& row : command.options())
    row.name == option::kWithRules.name ? add_inspect_rules(app, row, request)
                                        : add_option(app, row, request);
}

}  // namespace

std::optional<std::string> parse_arguments(int argc, const char* const* argv, Request& request) {
  CLI::App app(
      "Merge, convert and verify model checkpoints, without PyTorch and without running pickles.",
      "reshard");
  app.formatter(std::make_shared<HelpFormatter>());
  app.footer(kExamples);
  app.set_version_flag("--version", "reshard " RESHARD_VERSION, "Print the version");
  app.require_subcommand(0, 1);
  for (const Command& command : all_commands()) add_command(app, command, argc, request);
  std::string shell;
  CLI::App& completions = *app.add_subcommand("completions", "Print the completions for a shell");
  completions.footer(kCompletionsExamples)
      ->add_option("SHELL", shell, "bash, zsh or fish")
      ->required()
      ->type_name("");
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return app.help();
  } catch (const CLI::CallForVersion& version) {
    return formatted("{}\n", version.what());
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    throw usage_error("{}", error.what())
        .with_hint(
            formatted("see `reshard {}--help`", chosen.empty() ? "" : chosen[0]->get_name() + " "));
  }
  if (completions.parsed()) return completions_for(shell);
  if (app.get_subcommands().empty()) {
    throw usage_error(
        "a command is needed: merge, convert, average, inspect, verify, diff or merge-weights")
        .with_hint("see `reshard --help`");
  }
  if (request.verb == Verb::kAverage) request.set_paths(std::exchange(request.further_paths, {}));
  if (request.verb == Verb::kInspect) require_inspected(request);
  return std::nullopt;
}

}  // namespace reshard::cli
