#include "jobs/convert.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "engine/staging.h"
#include "formats/hf/write.h"
#include "formats/registry.h"
#include "formats/side_files.h"
#include "jobs/adapt.h"
#include "jobs/check_output.h"
#include "jobs/convert_options.h"
#include "jobs/locate.h"
#include "jobs/select.h"
#include "models/parameters.h"
#include "models/rules/builtin.h"
#include "models/tied_head.h"

namespace reshard {
namespace {

Format target_format(const ConvertOptions& options, const Origin& source) {
  if (const std::optional<Format> format = options.to ? options.to : parse_format(source.format))
    return *format;
  throw usage_error("{}: its format, {}, is not one that can be written", source.path.string(),
                    source.format)
      .with_hint("pass --to with one of " + join(target_names(), ", "));
}

/// The names that a selection leaves may no longer show the model's family.
void keep_rules_of_whole_model(Checkpoint& source, const Selection& selection) {
  if (selection.include.empty() && selection.exclude.empty() && selection.strip_prefixes.empty())
    return;
  source.rules =
      reading(source.origin.path.string(), [&] { return rules_for(source, source.parameters); });
  // A new name has no rule, although the tensor may have had one.
  if (!selection.strip_prefixes.empty()) source.origin.was_joined_by_rules = false;
}

Wanted wanted_for(const fs::path& checkpoint, const ConvertOptions& options) {
  const std::optional<Format> format =
      options.to ? options.to : parse_format(locate(checkpoint, options.source).candidate.format);
  Wanted wanted;
  if (options.with_optimizer && format != Format::kHuggingFace)
    wanted.optimizer = Wanted::Need::kYes;
  const Selection& selection = options.selection;
  const bool keeps_all = selection.include.empty() && selection.exclude.empty() &&
                         selection.strip_prefixes.empty() && !selection.dtype &&
                         options.like.empty() && options.parallel.stage_layers.empty() &&
                         !options.vocab_size && !options.vocab_multiple;
  if (format == Format::kDeepSpeed && keeps_all)
    wanted.kept_degrees = {.tp = options.parallel.tp, .pp = options.parallel.pp};
  return wanted;
}

Selection selection_for(const Checkpoint& source, const std::optional<Checkpoint>& like,
                        const ConvertOptions& options, Format format) {
  Selection selection = options.selection;
  // A job that resumes in the same framework will ask for the names that it saved.
  const std::string& from = source.origin.format;
  const bool stays =
      format == Format::kDeepSpeed
          ? from == "deepspeed"
          : format != Format::kHuggingFace && is_one_of(from, {"dcp", "fsdp", "fsdp-full"});
  selection.keep_wrappers = selection.keep_wrappers || stays;
  if (format == Format::kDeepSpeed && !selection.dtype && like &&
      like->origin.format == "deepspeed")
    selection.dtype = main_dtype(like->weights());
  return selection;
}

/// A folder with only a config and a tokenizer will do.
Checkpoint open_base(const fs::path& path, bool with_optimizer) {
  if (is_folder(path) && detect_all(Folder::list(path)).empty()) {
    Checkpoint base{.side_files = side_files_in(path), .origin = {.path = path}};
    if (base.side_file("config.json") || base.side_file("adapter_config.json") ||
        base.side_file("tokenizer_config.json"))
      return base;
  }
  Checkpoint base = open_checkpoint(
      path, {}, {.optimizer = with_optimizer ? Wanted::Need::kYes : Wanted::Need::kNo});
  restore_tied_head(base);
  return base;
}

/// Files of an earlier checkpoint that stayed would be loaded in place of ours, or with them.
Destination destination_for(const fs::path& out, const Plan& plan, const Checkpoint& source,
                            Format format) {
  Destination destination{.folder = out, .replaces_folders = true};
  if (!is_folder(out)) return destination;
  const Folder folder = Folder::list(out);
  std::set<std::string> stale;
  for (const Output& output : plan.outputs) stale.insert(*fs::path(output.name).begin());
  for (const Candidate& candidate : detect_all(folder)) {
    const bool would_compete =
        format == Format::kHuggingFace
            ? candidate.format == "hf"
            : !candidate.format.empty() && candidate.model_index == source.origin.model_index;
    if (!would_compete) continue;
    stale.insert(candidate.members.begin(), candidate.members.end());
    if (format != Format::kHuggingFace)
      stale.insert(candidate.companions.begin(), candidate.companions.end());
  }
  const bool is_adapter = plan.outputs.back().name.starts_with("adapter_model");
  const bool has_tokenizer = std::ranges::any_of(stale, [](const std::string& name) {
    return kind_of_side_file(name) == SideFile::kTokenizer;
  });
  for (const std::string& name : folder.names) {
    const SideFile kind = is_folder(out / name) ? SideFile::kUnknown : kind_of_side_file(name);
    const bool is_of_a_run = kind == SideFile::kOfOneRank || kind == SideFile::kTrainingState;
    const bool is_stale =
        stale.contains(name) || (kind == SideFile::kTokenizer && has_tokenizer) ||
        (format == Format::kHuggingFace ? name == "adapter_config.json" && !is_adapter
                                        : is_of_a_run);
    (is_stale ? destination.displaced : destination.kept).push_back(name);
  }
  std::ranges::stable_partition(destination.displaced, is_index_name);
  return destination;
}

}  // namespace

JobReport write_checkpoint(Checkpoint source, const fs::path& out, const ConvertOptions& options,
                           Job job) {
  const Format format = target_format(options, source.origin);
  check_convert_options(options, format);
  if (source.weights().empty())
    throw not_found("{}: there are no weights in it", source.origin.path.string());
  const bool is_export = format == Format::kHuggingFace;
  if (is_export || !options.with_optimizer) source.optimizer.reset();

  std::optional<Checkpoint> like;
  if (!options.like.empty())
    like = open_base(options.like,
                     /*with_optimizer=*/format == Format::kDeepSpeed && source.optimizer);
  if (source.model_ranks.empty()) {
    keep_rules_of_whole_model(source, options.selection);
    // DeepSpeed's optimizer is in float32, whatever the model runs in.
    select_parameters(source, selection_for(source, like, options, format), job,
                      /*casts_optimizer=*/format != Format::kDeepSpeed);
  }

  WriteOptions write_options{
      .dp = options.dp.value_or(source.origin.degrees.dp.value_or(source.origin.ranks)),
      .with_training_state = options.with_optimizer,
      .max_shard_bytes = options.max_shard_bytes.value_or(kDefaultShardBytes),
      .like = std::move(like),
      .parallel = options.parallel,
      .names = options.names,
      .vocabulary = options.vocab_size,
      .vocabulary_multiple = options.vocab_multiple,
      .zero = options.zero,
      .is_cast = options.selection.dtype.has_value()};
  if (write_options.like) job.protect(*write_options.like);
  reading(source.origin.path.string(), [&] { adapt_to(format, source, write_options, job); });
  if (!is_export && options.with_optimizer && !source.optimizer)
    job.note("there is no optimizer state to carry");
  const Writer write = target_of(format).write;
  Export result =
      reading(source.origin.path.string(), [&] { return write(source, write_options); });
  for (std::string& note : result.notes) job.note(std::move(note));
  for (std::string& warning : result.warnings) job.warn(std::move(warning));
  OutputCheck check;
  if (job.verifies()) {
    check = is_export ? check_against(std::move(result.weights), result.plan)
                      : check_against(source, options, format);
  }
  const fs::path folder = resolved_output(out);
  job.write(
      result.plan, [&] { return destination_for(folder, result.plan, source, format); }, check);
  return std::move(job).finish(result.tensors);
}

JobReport convert(const fs::path& checkpoint, const fs::path& out, const ConvertOptions& options,
                  const JobSettings& settings) {
  return convert(checkpoint, out, options, Job(settings));
}

JobReport convert(const fs::path& checkpoint, const fs::path& out, const ConvertOptions& options,
                  Job job) {
  Checkpoint source = open_checkpoint(checkpoint, options.source, wanted_for(checkpoint, options));
  restore_tied_head(source);
  job.introduce(source);
  return write_checkpoint(std::move(source), out, options, std::move(job));
}

}  // namespace reshard
