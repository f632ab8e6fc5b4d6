#include "jobs/convert/convert.h"

#include <algorithm>

#include "base/text.h"
#include "formats/deepspeed/config.h"
#include "formats/deepspeed/job.h"
#include "formats/registry.h"
#include "formats/side_files.h"
#include "jobs/check/damage.h"
#include "jobs/convert/adapt.h"
#include "jobs/convert/check_output.h"
#include "jobs/convert/convert_options.h"
#include "jobs/convert/hints.h"
#include "jobs/convert/merge.h"
#include "jobs/locate/locate.h"
#include "models/megatron/dist_marks.h"
#include "models/rules/builtin.h"
#include "state/parameters.h"
#include "state/tied_head.h"
#include "transforms/common_form.h"
#include "transforms/select.h"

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

PartsToRead parts_to_read(const fs::path& checkpoint, const ConvertOptions& options) {
  const std::optional<Format> format =
      options.to ? options.to : parse_format(locate(checkpoint, options.source).candidate.format);
  PartsToRead wanted;
  if (options.with_optimizer && format != Format::kHuggingFace)
    wanted.optimizer = PartsToRead::Need::kYes;
  const Selection& selection = options.selection;
  const bool keeps_all = selection.include.empty() && selection.exclude.empty() &&
                         selection.strip_prefixes.empty() && !asks_for_cast(selection) &&
                         options.like.empty() && options.parallel.stage_layers.empty() &&
                         !options.vocab_size && !options.vocab_multiple;
  if (format == Format::kDeepSpeed && keeps_all)
    wanted.kept_degrees = {.tp = options.parallel.tp, .pp = options.parallel.pp};
  return wanted;
}

/// Applies the user's filters and casts.
void select(Checkpoint& source, Selection selection, const WriteOptions& options, Format format,
            Job& job) {
  if (!source.model_ranks.empty()) return;
  keep_rules_of_whole_model(source, selection);
  // A job that resumes in the same framework will ask for the names that it saved.
  const std::string& from = source.origin.format;
  const bool stays =
      format == Format::kDeepSpeed
          ? from == "deepspeed"
          : format != Format::kHuggingFace && is_one_of(from, {"dcp", "fsdp", "fsdp-full"});
  selection.keep_wrappers = selection.keep_wrappers || stays;
  if (format == Format::kDeepSpeed) deepspeed::add_casts_for_job(selection, source, options);
  const Framework framework = target_of(format).framework;
  const bool keeps_masters =
      framework == Framework::kDeepSpeed || (framework == Framework::kMegatron && source.optimizer);
  select_parameters(source, selection, job,
                    {keeps_masters ? CastPolicy::Kind::kMixedPrecision : CastPolicy::Kind::kWeights,
                     options.like ? &*options.like : nullptr});
}

/// A base's optimizer tells the groups and the Adam of the new job. DeepSpeed cannot do without
/// those, but for PyTorch a base whose optimizer is in doubt can still give its names.
Checkpoint open_base(const fs::path& path, const Checkpoint& source, Format format) {
  const auto open = [&](PartsToRead::Need optimizer) {
    Checkpoint base = open_checkpoint(path, {}, {.optimizer = optimizer});
    restore_tied_head(base);
    return base;
  };
  const bool is_for_pytorch = target_of(format).framework == Framework::kPyTorch;
  if (!source.optimizer || (format != Format::kDeepSpeed && !is_for_pytorch))
    return open(PartsToRead::Need::kNo);
  try {
    return open(PartsToRead::Need::kYes);
  } catch (const Error& error) {
    if (!is_for_pytorch || error.kind() != ErrorKind::kAmbiguous) throw;
    return open(PartsToRead::Need::kIfClear);
  }
}

/// Whether it is a folder with a config or a tokenizer, and no weights beside those.
bool only_describes_model(const fs::path& path) {
  const Folder folder = is_folder(path) ? Folder::list(path) : Folder();
  const auto is_description = [](const std::string& name) {
    return name == "config.json" || name == "adapter_config.json" || is_of_tokenizer(name);
  };
  return std::ranges::any_of(folder.names, is_description) && detect_all(folder).empty();
}

WriteOptions write_options_for(const Checkpoint& source, const ConvertOptions& options,
                               Format format) {
  WriteOptions write_options{
      .dp = options.dp.value_or(source.origin.degrees.dp.value_or(source.origin.ranks)),
      .with_training_state = options.with_optimizer,
      .max_shard_bytes = options.max_shard_bytes,
      .rules = read_options(options.source, {}).rules.rules,
      .parallel = options.parallel,
      .names = options.names,
      .vocabulary = options.vocab_size,
      .vocabulary_multiple = options.vocab_multiple,
      .zero = options.zero,
      .is_cast = options.selection.dtype.has_value()};
  const bool is_for_deepspeed = format == Format::kDeepSpeed;
  if (is_for_deepspeed && lowercase(options.like.extension().native()) == ".json") {
    write_options.job_config = deepspeed::read_config(options.like);
    write_options.is_cast = write_options.is_cast || deepspeed::dtype_of_job(write_options);
  } else if (!is_for_deepspeed && only_describes_model(options.like)) {
    write_options.like = {.side_files = side_files_in(options.like),
                          .origin = {.path = options.like}};
  } else if (!options.like.empty()) {
    write_options.like = open_base(options.like, source, format);
  }
  return write_options;
}

void keep_wanted_parts(Checkpoint& source, const ConvertOptions& options, Format format) {
  if (source.weights().empty())
    throw not_found("{}: there are no weights in it", source.origin.path.string());
  if (format == Format::kHuggingFace || !options.with_optimizer || has_blank_optimizer(source))
    source.optimizer.reset();
  // Only DeepSpeed has a place for master weights without an optimizer.
  if (source.optimizer || format == Format::kDeepSpeed) return;
  std::erase_if(source.parameters, [](const Parameter& one) { return !one.weight; });
  for (Parameter& parameter : source.parameters) {
    parameter.master.reset();
    parameter.slots.clear();
  }
}

WritePlan plan_for(Checkpoint source, const WriteOptions& options, Format format, Job& job) {
  const bool is_export = format == Format::kHuggingFace;
  WritePlan result = reading(source.origin.path.string(), [&] {
    adapt_to(format, source, options, job);
    if (!is_export && options.with_training_state && !source.optimizer)
      job.note("there is no optimizer state to carry");
    return target_of(format).write(source, options);
  });
  if (!is_export) note_lost_metadata(source, job);
  for (const Note& note : result.notes) job.note(note);
  for (std::string& warning : result.warnings) job.warn(std::move(warning));
  require_sound_copies(result.plan);
  return result;
}

}  // namespace

JobReport write_checkpoint(const std::function<Checkpoint()>& open, const fs::path& out,
                           const ConvertOptions& options, Job job) {
  const fs::path folder = resolved_output(out);
  job.recover(folder);
  Checkpoint source = open();
  job.introduce(source);
  const Format format = target_format(options, source.origin);
  check_convert_options(options, format);
  if (format != Format::kDcp) refuse_megatron_fsdp(source);
  keep_wanted_parts(source, options, format);
  const WriteOptions write_options = write_options_for(source, options, format);
  if (write_options.like) job.protect(*write_options.like);
  for (const fs::path& file : {options.like, options.source.rules, options.source.shapes}) {
    if (is_file(file)) job.protect(file);
  }
  select(source, options.selection, write_options, format, job);

  const auto select_afresh = [&] {
    Checkpoint fresh = open();
    Job unheard({});
    keep_wanted_parts(fresh, options, format);
    select(fresh, options.selection, write_options, format, unheard);
    return fresh;
  };
  const int64_t model_index = source.origin.model_index;
  try {
    const WritePlan result = plan_for(std::move(source), write_options, format, job);
    const auto find_destination = [&] {
      return format == Format::kHuggingFace
                 ? export_destination(folder, result.plan)
                 : training_destination(folder, result.plan, model_index);
    };
    job.write(result.plan, find_destination, check_checkpoint(select_afresh, options, format));
    return std::move(job).finish(result.tensors);
  } catch (const Error& error) {
    if (!suggests_exclusion(error)) throw;
    throw with_exact_exclusions(error, select_afresh().weights(), "pass --no-optimizer");
  }
}

JobReport convert(const fs::path& checkpoint, const fs::path& out, const ConvertOptions& options,
                  const JobSettings& settings) {
  return convert(checkpoint, out, options, Job(settings));
}

JobReport convert(const fs::path& checkpoint, const fs::path& out, const ConvertOptions& options,
                  Job job) {
  const auto open = [&] {
    Checkpoint source =
        open_checkpoint(checkpoint, options.source, parts_to_read(checkpoint, options));
    restore_tied_head(source);
    return source;
  };
  return write_checkpoint(open, out, options, std::move(job));
}

}  // namespace reshard
