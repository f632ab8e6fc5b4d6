#include "jobs/merge.h"

#include "core/text.h"
#include "jobs/check_output.h"
#include "models/tied_head.h"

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

Wanted wanted_for(Part part) {
  using enum Wanted::Need;
  return part == Part::kOptimizer ? Wanted{.weights = kIfClear, .optimizer = kYes}
                                  : Wanted{.master = part == Part::kMaster};
}

}  // namespace

std::string model_file_name(WeightsFormat format) {
  return format == WeightsFormat::kTorch ? "pytorch_model.bin" : "model.safetensors";
}

Destination weights_destination(const fs::path& folder, const std::string& name) {
  Destination destination{.folder = folder, .displaced = weight_files_in(folder, name)};
  // transformers takes safetensors if it finds both kinds.
  const std::string preferred = model_file_name(WeightsFormat::kSafetensors);
  const std::string fallback = model_file_name(WeightsFormat::kTorch);
  if (name == preferred) destination.hidden = weight_files_in(folder, fallback);
  if (name == fallback) {
    std::ranges::move(weight_files_in(folder, preferred),
                      std::back_inserter(destination.displaced));
  }
  return destination;
}

void note_what_is_left_out(const Checkpoint& checkpoint, Job& job) {
  constexpr size_t kMostNamed = 12;
  if (const std::vector<std::string> keys = top_keys(checkpoint.extras); !keys.empty()) {
    job.note("left out what is saved with the tensors: " + abridged(keys, kMostNamed));
  }
  if (!checkpoint.side_files.empty()) {
    job.note("left out the files beside it: " + abridged(file_names(checkpoint.side_files)));
  }
}

JobReport merge(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                const JobSettings& settings) {
  return merge(checkpoint, out, options, Job(settings));
}

JobReport merge(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                Job job) {
  const WeightsTarget target = weights_target(resolved_output(out), options);
  Checkpoint source = open_checkpoint(checkpoint, options.source, wanted_for(options.part));
  if (options.part != Part::kOptimizer) restore_tied_head(source);
  job.introduce(source);

  const std::vector<NamedTensor> tensors =
      select_tensors(source, options.part, options.selection, job);
  if (options.part == Part::kOptimizer)
    job.note("left out the weights and the optimizer's settings");
  note_what_is_left_out(source, job);
  const int64_t max_shard_bytes =
      options.max_shard_bytes.value_or(target.is_file ? INT64_MAX : kDefaultShardBytes);
  const Plan plan = reading(source.origin.path.string(), [&] {
    return plan_weight_files(tensors, target.format, target.name, max_shard_bytes);
  });
  if (target.is_file && plan.outputs.size() > 1) {
    throw usage_error("{}: the tensors exceed --max-shard-size, but the output is one file",
                      out.string())
        .with_hint("give a folder as the output");
  }
  job.write(
      plan, [&] { return weights_destination(target.folder, target.name); },
      check_against(tensors, plan));
  return std::move(job).finish(std::ssize(tensors));
}

}  // namespace reshard
