#include "jobs/convert/merge.h"

#include "base/text.h"
#include "jobs/convert/check_output.h"
#include "jobs/convert/hints.h"
#include "models/megatron/dist_marks.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

struct WeightsTarget {
  fs::path folder;
  std::string name;
  WeightsFormat format = WeightsFormat::kSafetensors;
  bool is_file = false;
};

std::optional<WeightsFormat> format_named_by(const fs::path& out) {
  if (is_folder(out)) return std::nullopt;
  const std::string extension = lowercase(out.extension().string());
  if (extension == ".safetensors") return WeightsFormat::kSafetensors;
  if (is_one_of(extension, {".bin", ".pt", ".pth", ".ckpt"})) return WeightsFormat::kTorch;
  return std::nullopt;
}

WeightsTarget weights_target(const fs::path& out, const MergeOptions& options) {
  if (const std::optional<WeightsFormat> named = format_named_by(out)) {
    if (options.format.value_or(*named) != *named) {
      throw usage_error("{}: its extension and --format disagree", out.string());
    }
    return {out.has_parent_path() ? out.parent_path() : ".", out.filename(), *named, true};
  }
  const WeightsFormat format = options.format.value_or(WeightsFormat::kSafetensors);
  if (options.part != Part::kOptimizer) return {out, model_file_name(format), format};
  // Not optimizer.bin or optimizer.pt, which the frameworks would take for their own nested form.
  return {out, format == WeightsFormat::kTorch ? "optimizer_state.bin" : "optimizer.safetensors",
          format};
}

Checkpoint open_source(const fs::path& path, const MergeOptions& options) {
  using enum PartsToRead::Need;
  if (options.part == Part::kOptimizer)
    return open_checkpoint(path, options.source, {.weights = kIfClear, .optimizer = kYes});
  Checkpoint source =
      open_checkpoint(path, options.source, {.master = options.part == Part::kMaster});
  if (options.source.key.empty()) refuse_megatron_fsdp(source);
  restore_tied_head(source);
  return source;
}

Plan plan_for(const std::vector<NamedTensor>& tensors, const Checkpoint& source,
              const WeightsTarget& target, const MergeOptions& options) {
  const int64_t max_shard_bytes =
      options.max_shard_bytes.value_or(target.is_file ? INT64_MAX : kDefaultShardBytes);
  Plan plan = reading(source.origin.path.string(), [&] {
    return plan_weight_files(tensors, target.format, target.name, max_shard_bytes, source.metadata);
  });
  if (target.is_file && plan.outputs.size() > 1) {
    throw usage_error("{}: the tensors exceed --max-shard-size, but the output is one file",
                      (target.folder / target.name).lexically_normal().string())
        .with_hint("give a folder as the output");
  }
  return plan;
}

}  // namespace

void note_what_is_left_out(const Checkpoint& checkpoint, Job& job) {
  if (const std::vector<std::string> keys = top_keys(checkpoint.extras); !keys.empty()) {
    job.note({"left out what is saved with the tensors", keys});
  }
  if (!checkpoint.side_files.empty()) {
    job.note({"left out the files beside it", file_names(checkpoint.side_files)});
  }
}

void note_lost_metadata(const Checkpoint& checkpoint, Job& job) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : checkpoint.metadata) {
    if (key != "format") keys.push_back(key);
  }
  if (!keys.empty())
    job.note(
        {"only safetensors have a place for the header's metadata, so these are left out", keys});
}

JobReport merge(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                const JobSettings& settings) {
  return merge(checkpoint, out, options, Job(settings));
}

JobReport merge(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                Job job) {
  const WeightsTarget target = weights_target(resolved_output(out), options);
  job.recover(target.folder);
  const Checkpoint source = open_source(checkpoint, options);
  job.introduce(source);
  job.protect(options.source.rules);
  job.protect(options.source.shapes);

  const std::vector<NamedTensor> tensors =
      select_tensors(source, options.part, options.selection, job);
  if (options.part == Part::kOptimizer)
    job.note("left out the weights and the optimizer's settings");
  note_what_is_left_out(source, job);
  if (target.format != WeightsFormat::kSafetensors) note_lost_metadata(source, job);
  const auto select_afresh = [&] {
    Job unheard({});
    return select_tensors(open_source(checkpoint, options), options.part, options.selection,
                          unheard);
  };
  try {
    const Plan plan = plan_for(tensors, source, target, options);
    const auto find_destination = [&] {
      return target.is_file && target.name != model_file_name(target.format)
                 ? files_destination(target.folder, plan)
                 : weights_destination(target.folder, target.name);
    };
    job.write(plan, find_destination, check_weight_files(select_afresh, plan));
  } catch (const Error& error) {
    if (!suggests_exclusion(error)) throw;
    throw with_exact_exclusions(error, tensors, error.hint());
  }
  return std::move(job).finish(std::ssize(tensors));
}

}  // namespace reshard
