#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/text.h"
#include "cli/examples.h"
#include "formats/registry.h"
#include "options/names.h"

namespace reshard::cli {
namespace {

/// An option whose text `convert` turns into a value, or refuses by returning nothing.
template <typename Field, typename Convert>
CLI::Option* add_converted(CLI::App& command, const std::string& flag, const std::string& form,
                           Field& target, Convert convert, const std::string& help) {
  const auto take = [&target, convert, flag, form](const std::string& text) {
    const auto value = convert(text);
    if (!value) throw usage_error("{} takes {}, not '{}'", flag, form, text);
    if constexpr (std::is_assignable_v<Field&, decltype(value)>) {
      target = value;
    } else {
      target = *value;
    }
  };
  return command.add_option_function<std::string>(flag, take, help);
}

template <typename Field, typename Convert>
void add_choice(CLI::App& command, const std::string& flag, Field& target,
                const std::vector<std::string>& names, Convert convert, const std::string& help) {
  add_converted(command, flag, join(names, " or "), target, convert, help)
      ->type_name(join(names, "|"));
}

void add_repeatable(CLI::App& command, const std::string& flag, const std::string& form,
                    std::vector<std::string>& target, const std::string& help) {
  // Not into the vector itself, for which CLI11 would take "[ab]" as a list.
  const CLI::callback_t take = [&target](const CLI::results_t& texts) {
    target = texts;
    return true;
  };
  command.add_option(flag, take, help + "; may be repeated")
      ->type_name(form)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

/// With a suffix they are the options of a second checkpoint.
void add_choice_options(CLI::App& command, SourceOptions& options, const std::string& suffix = "") {
  const auto help = [&](const char* text) { return suffix.empty() ? text : "The same for B"; };
  command
      .add_option("--tag" + suffix, options.tag,
                  help("Which of several checkpoints: its name, or latest"))
      ->type_name("NAME");
  add_converted(command, "--model-index" + suffix, "a number from 0", options.model_index,
                parse_count, help("Which of several models that accelerate saved (default 0)"))
      ->type_name("N");
  command
      .add_option("--key" + suffix, options.key,
                  help("The subtree that holds the weights, such as app.model"))
      ->type_name("PATH");
  command
      .add_option_function<std::string>(
          "--shapes" + suffix, [&](const std::string& path) { options.shapes = path; },
          help("JSON with the names and shapes in flat FSDP buffers"))
      ->type_name("FILE");
  add_converted(command, "--source-ranks" + suffix, "a number from 1", options.source_ranks,
                parse_count,
                help("How many ranks saved it, where the files cannot show that all are there"))
      ->type_name("N");
  add_choice(command, "--optimizer-order" + suffix, options.optimizer_order, {"model"},
             parse_optimizer_order,
             help("Say that an optimizer without names was given model.parameters()"));
}

void add_source_options(CLI::App& command, Arguments& arguments, SourceOptions& options) {
  command
      .add_option("CHECKPOINT", arguments.checkpoint,
                  "A run folder, a checkpoint folder, an inner folder or one file")
      ->required()
      ->type_name("");
  add_choice_options(command, options);
}

void add_rules_option(CLI::App& command, SourceOptions& options) {
  command
      .add_option_function<std::string>(
          "--rules", [&](const std::string& path) { options.rules = path; },
          "JSON that says how tensor parallelism cuts tensors")
      ->type_name("FILE");
}

/// With a file it means what it does for the other commands, and alone it asks for the rules.
void add_inspect_rules_option(CLI::App& command, Arguments& arguments) {
  const CLI::callback_t take = [&arguments](const CLI::results_t& texts) {
    for (const std::string& text : texts) {
      if (text.empty()) {
        arguments.print_rules = true;
      } else {
        arguments.source.rules = text;
      }
    }
    return true;
  };
  command.add_option("--rules", take, "Print the partition rules that apply; with FILE, add those")
      ->type_name("[FILE]")
      ->type_size(0, 1)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  command.get_option("CHECKPOINT")->required(false);
}

/// In `inspect --rules CHECKPOINT`, the option has taken the checkpoint.
void require_inspected(Arguments& arguments) {
  if (!arguments.checkpoint.empty()) return;
  if (arguments.source.rules.empty())
    throw usage_error("CHECKPOINT is required").with_hint("see `reshard inspect --help`");
  arguments.checkpoint = std::exchange(arguments.source.rules, {});
  arguments.print_rules = true;
}

void add_count(CLI::App& command, const std::string& flag, std::optional<int64_t>& target,
               const std::string& help) {
  add_converted(command, flag, "a number from 1", target, parse_count, help)->type_name("N");
}

std::optional<Dims> parse_counts(const std::string& text) {
  Dims counts;
  for (const std::string& part : split(text, ',')) {
    const std::optional<int64_t> count = parse_count(part);
    if (!count) return std::nullopt;
    counts.push_back(*count);
  }
  return counts;
}

void add_layout_options(CLI::App& command, ConvertOptions& options) {
  ModelParallel& parallel = options.parallel;
  add_count(command, "--dp", options.dp,
            "Data-parallel ranks; each degree is the source's by default");
  add_count(command, "--tp", parallel.tp, "Tensor-parallel ranks");
  add_count(command, "--pp", parallel.pp, "Pipeline stages");
  add_count(command, "--vpp", parallel.vpp, "Virtual stages on each rank");
  add_count(command, "--ep", parallel.ep, "Expert-parallel ranks");
  add_count(command, "--etp", parallel.etp, "Tensor-parallel ranks for each expert");
  add_converted(command, "--stage-layers", "numbers with commas", parallel.stage_layers,
                parse_counts, "The layers on each stage, if they differ")
      ->type_name("N,N,...");
  add_choice(command, "--names", options.names, {"local", "te", "te-grouped"}, parse_layer_names,
             "Megatron's layers: its own, or Transformer Engine's");
  add_count(command, "--zero-stage", options.zero.stage, "DeepSpeed's ZeRO stage: 1, 2 or 3");
  add_count(command, "--sub-group-size", options.zero.sub_group_size,
            "The sub_group_size of ZeRO stage 3");
  command.add_flag_function(
      "--round-robin,!--no-round-robin",
      [&](int64_t count) { options.zero.round_robin = count > 0; },
      "The round_robin_gradients of ZeRO stages 1 and 2");
  add_count(command, "--vocab-size", options.vocab_size, "The number of tokens, without padding");
  add_count(command, "--vocab-multiple", options.vocab_multiple,
            "Megatron's --make-vocab-size-divisible-by (default: the source's, or 128)");
}

DTypeOverride parse_override(const std::string& text) {
  const size_t equals = text.rfind('=');
  const std::optional<DType> dtype = parse_dtype(text.substr(equals + 1));
  if (equals == std::string::npos || equals == 0 || !dtype)
    throw usage_error("--dtype-of takes GLOB=TYPE, such as '*.norm.weight=fp32', not '{}'", text);
  return {text.substr(0, equals), *dtype};
}

void add_selection_options(CLI::App& command, Selection& selection) {
  add_converted(command, "--dtype",
                "a floating type such as float32, bfloat16, float16, float8_e4m3fn or float8_e5m2",
                selection.dtype, parse_dtype,
                "Cast the weights, rounding as PyTorch does: bf16, fp16, fp32, ...")
      ->type_name("TYPE");
  const CLI::callback_t take_overrides = [&selection](const CLI::results_t& texts) {
    std::ranges::transform(texts, std::back_inserter(selection.dtype_of), parse_override);
    return true;
  };
  command
      .add_option("--dtype-of", take_overrides,
                  "The type of these tensors, whatever --dtype says; may be repeated")
      ->type_name("GLOB=TYPE")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  add_repeatable(command, "--include", "GLOB", selection.include, "Only these tensors");
  add_repeatable(command, "--exclude", "GLOB", selection.exclude, "Not these tensors");
  add_repeatable(command, "--strip-prefix", "PREFIX", selection.strip_prefixes,
                 "Remove this from names");
  command.add_flag("--keep-wrappers", selection.keep_wrappers,
                   "Keep _orig_mod. and the like in names");
}

void add_shard_size(CLI::App& command, std::optional<int64_t>& max_shard_bytes) {
  add_converted(command, "--max-shard-size", "a size such as 5GB or 500MiB", max_shard_bytes,
                parse_bytes, "Past this, write shards and an index (default 5GB)")
      ->type_name("SIZE");
}

void add_output_options(CLI::App& command, Arguments& arguments) {
  command.add_flag("--json", arguments.json, "Print the result as JSON");
  command.add_flag("-q,--quiet", arguments.quiet, "No notes, progress or summary; warnings remain");
}

void add_threads_option(CLI::App& command, JobSettings& settings) {
  const auto parse_threads = [](const std::string& text) -> std::optional<int> {
    const int64_t count = parse_count(text).value_or(0);
    return count >= 1 && count <= kMostThreads ? std::optional(static_cast<int>(count))
                                               : std::nullopt;
  };
  add_converted(command, "--threads", formatted("a number from 1 to {}", kMostThreads),
                settings.threads, parse_threads, "Default: one for each core, from 2 to 8")
      ->type_name("N");
}

void add_job_options(CLI::App& command, Arguments& arguments) {
  command.add_flag("--sync,!--no-sync", arguments.settings.sync,
                   "Wait until the output is on the disk (the default), or do not");
  command.add_flag("--dry-run", arguments.settings.dry_run,
                   "Check the headers and list the output; write nothing");
  add_threads_option(command, arguments.settings);
  add_output_options(command, arguments);
}

void add_safety_options(CLI::App& command, JobSettings& settings) {
  command.add_flag("--force", settings.force, "Replace what is in the way at OUT");
  command.add_flag("--verify", settings.verify,
                   "Read the output back, and compare it with the source");
  command.add_flag("--resume", settings.resume, "Keep what an interrupted job has already written");
  command.add_flag_callback(
      "--no-checksums", [&] { settings.checksums = false; }, "Do not check the input's CRCs");
  const auto parse_replicas = [](const std::string& text) {
    return is_one_of(text, {"equal", "first"}) ? std::optional(text == "first") : std::nullopt;
  };
  add_choice(command, "--replicas", settings.first_replica, {"equal", "first"}, parse_replicas,
             "Where ranks' copies differ: refuse (default), or take the first");
}

CLI::App& add_command(CLI::App& app, Arguments& arguments, Verb verb, const std::string& name,
                      const std::string& description, const std::string& examples) {
  return *app.add_subcommand(name, description)->footer(examples)->callback([&arguments, verb] {
    arguments.verb = verb;
  });
}

void add_merge(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_command(app, arguments, Verb::kMerge, "merge",
                                  "Write a checkpoint's tensors whole", kMergeExamples);
  MergeOptions& options = arguments.merge;
  add_source_options(command, arguments, options.source);
  command
      .add_option("OUT", arguments.out, "A folder, or a file ending in .safetensors, .bin or .pt")
      ->required()
      ->type_name("");
  add_rules_option(command, options.source);
  add_choice(command, "--part", options.part, {"model", "master", "optimizer"}, parse_part,
             "What to write (default model)");
  add_choice(command, "--format", options.format, {"safetensors", "torch"}, parse_weights_format,
             "Default: by the name of OUT, else safetensors");
  add_shard_size(command, options.max_shard_bytes);
  add_selection_options(command, options.selection);
  add_safety_options(command, arguments.settings);
  add_job_options(command, arguments);
}

void add_convert(CLI::App& app, Arguments& arguments) {
  CLI::App& command =
      add_command(app, arguments, Verb::kConvert, "convert",
                  "Write a checkpoint in another format, or for other ranks", kConvertExamples);
  ConvertOptions& options = arguments.convert;
  add_source_options(command, arguments, options.source);
  command.add_option("OUT", arguments.out, "A new or empty folder")->required()->type_name("");
  add_choice(command, "--to", options.to, target_names(), parse_format,
             "Default: the source's format");
  add_layout_options(command, options);
  add_rules_option(command, options.source);
  command.add_flag_callback(
      "--no-optimizer", [&] { options.with_optimizer = false; },
      "Leave out the optimizer, the scheduler and the trainer's state");
  command
      .add_option_function<std::string>(
          "--like", [&](const std::string& path) { options.like = path; },
          "A base model's folder, whose names, shapes and missing side files to take; or a "
          "checkpoint of the new job, or its DeepSpeed config")
      ->type_name("BASE");
  add_shard_size(command, options.max_shard_bytes);
  add_selection_options(command, options.selection);
  add_safety_options(command, arguments.settings);
  add_job_options(command, arguments);
}

void add_inspect(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_command(app, arguments, Verb::kInspect, "inspect",
                                  "Say what a checkpoint is and holds", kInspectExamples);
  add_source_options(command, arguments, arguments.source);
  add_inspect_rules_option(command, arguments);
  command.add_flag("--map", arguments.draw_map,
                   "Draw which rank's file holds which part of the model");
  command.add_flag("--tensors", arguments.list_tensors, "List every tensor");
  command.add_flag("--digest", arguments.digest,
                   "Read all data, and print a fingerprint of each tensor and part");
  add_threads_option(command, arguments.settings);
  add_output_options(command, arguments);
}

void add_verify(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_command(app, arguments, Verb::kVerify, "verify",
                                  "Find all that is wrong with a checkpoint", kVerifyExamples);
  add_source_options(command, arguments, arguments.source);
  add_rules_option(command, arguments.source);
  command.add_flag("--quick", arguments.quick, "Read only headers and counters");
  add_threads_option(command, arguments.settings);
  add_output_options(command, arguments);
}

void add_tolerance(CLI::App& command, const std::string& flag, DiffOptions& options,
                   double Tolerance::* field, const std::string& help) {
  const auto take = [&options, field](double number) {
    if (!options.tolerance) options.tolerance.emplace();
    (*options.tolerance).*field = number;
  };
  command.add_option_function<double>(flag, take, help)->type_name("X");
}

void add_diff(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_command(app, arguments, Verb::kDiff, "diff",
                                  "Compare two checkpoints as models", kDiffExamples);
  DiffOptions& options = arguments.diff;
  command.add_option("A", arguments.checkpoint, "A checkpoint of any format")
      ->required()
      ->type_name("");
  command.add_option("B", arguments.out, "Another")->required()->type_name("");
  add_choice(command, "--part", options.part, {"model", "master", "optimizer"}, parse_part,
             "Default: all that both have");
  add_tolerance(command, "--atol", options, &Tolerance::absolute, "Allow this much error");
  add_tolerance(command, "--rtol", options, &Tolerance::relative,
                "Allow this much more, times |B|");
  add_count(command, "--vocab-size", options.vocab_size,
            "The number of tokens; further rows are padding");
  add_selection_options(command, options.selection);
  add_choice_options(command, options.sources[0]);
  add_choice_options(command, options.sources[1], "-b");
  add_rules_option(command, options.sources[0]);
  add_threads_option(command, arguments.settings);
  add_output_options(command, arguments);
}

void add_merge_weights(CLI::App& app, Arguments& arguments) {
  CLI::App& command = add_command(app, arguments, Verb::kMergeWeights, "merge-weights",
                                  "Stand in for `accelerate merge-weights`", kMergeWeightsExamples);
  MergeWeightsOptions& options = arguments.merge_weights;
  command
      .add_option("checkpoint_directory", arguments.checkpoint,
                  "A folder of weights sharded by FSDP")
      ->required()
      ->type_name("");
  command.add_option("output_path", arguments.out, "The folder for the merged file")
      ->required()
      ->type_name("");
  command.add_flag_callback(
      "--unsafe_serialization,--unsafe-serialization", [&] { options.safe_serialization = false; },
      "Write pytorch_model.bin, not model.safetensors");
  command.add_flag("--remove_checkpoint_dir,--remove-checkpoint-dir", options.remove_checkpoint_dir,
                   "Remove the source once the output is checked and on the disk");
  add_job_options(command, arguments);
}

}  // namespace

void parse_arguments(int argc, const char* const* argv, Arguments& arguments) {
  CLI::App app(
      "Merge, convert and verify model checkpoints, without PyTorch and without running pickles.",
      "reshard");
  app.footer(kExamples);
  app.set_version_flag("--version", "reshard " RESHARD_VERSION, "Print the version");
  app.require_subcommand(0, 1);
  add_merge(app, arguments);
  add_convert(app, arguments);
  add_inspect(app, arguments);
  add_verify(app, arguments);
  add_diff(app, arguments);
  add_merge_weights(app, arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    arguments.text = app.help();
    return;
  } catch (const CLI::CallForVersion& version) {
    arguments.text = formatted("{}\n", version.what());
    return;
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    throw usage_error("{}", error.what())
        .with_hint(
            formatted("see `reshard {}--help`", chosen.empty() ? "" : chosen[0]->get_name() + " "));
  }
  if (arguments.verb == Verb::kInspect) require_inspected(arguments);
  arguments.diff.sources[1].rules = arguments.diff.sources[0].rules;
  if (arguments.verb == Verb::kPrint) {
    throw usage_error("a command is needed: merge, convert, inspect, verify, diff or merge-weights")
        .with_hint("see `reshard --help`");
  }
}

}  // namespace reshard::cli
