#include "jobs/convert/merge.h"

#include <algorithm>

#include "base/text.h"
#include "jobs/convert/steps.h"
#include "models/megatron/fsdp.h"
#include "transforms/arithmetic/dequantize.h"

namespace reshard {
namespace {

struct WeightsTarget {
  Location folder;
  std::string name;
  WeightsFormat format = WeightsFormat::kSafetensors;
  bool is_file = false;
};

std::optional<WeightsFormat> format_named_by(const Location& out) {
  if (names_torch_file(out)) return WeightsFormat::kTorch;
  if (!is_folder(out) && lowercase(out.extension()) == ".safetensors")
    return WeightsFormat::kSafetensors;
  return std::nullopt;
}

WeightsTarget weights_target(const Location& out, const MergeOptions& options) {
  if (const std::optional<WeightsFormat> named = format_named_by(out)) {
    if (options.format.value_or(*named) != *named) {
      throw usage_error("{}: its extension and {} disagree", out, option::kFormat);
    }
    return {parent_of(out), out.filename(), *named, true};
  }
  const WeightsFormat format = options.format.value_or(WeightsFormat::kSafetensors);
  if (options.part != Part::kOptimizer) return {out, model_file_name(format), format};
  // Not optimizer.bin or optimizer.pt, which the frameworks would take for their own nested form.
  return {out, format == WeightsFormat::kTorch ? "optimizer_state.bin" : "optimizer.safetensors",
          format};
}

Checkpoint open_source(const Location& path, const MergeOptions& options) {
  using enum PartsToRead::Need;
  const PartsToRead parts = options.part == Part::kOptimizer
                                ? PartsToRead{.weights = kIfClear, .optimizer = kYes}
                                : PartsToRead{.master = options.part == Part::kMaster};
  Checkpoint source = open_checkpoint(path, options.source, parts);
  if (options.source.key.empty()) undo_megatron_fsdp(source);
  if (dequantizes(options.selection.dtype)) dequantize(source, options.selection.dtype);
  return source;
}

Plan plan_files(const std::vector<NamedTensor>& tensors, const Checkpoint& source,
                const WeightsTarget& target, const MergeOptions& options) {
  const int64_t max_shard_bytes =
      options.max_shard_bytes.value_or(target.is_file ? INT64_MAX : kDefaultShardBytes);
  Plan plan = reading(source.origin.path, [&] {
    return plan_weight_files(tensors, target.format, target.name, max_shard_bytes, source.metadata);
  });
  if (target.is_file && plan.outputs.size() > 1) {
    throw usage_error("{}: the tensors exceed {}, but the output is one file",
                      (target.folder / target.name).lexically_normal(), option::kMaxShardSize)
        .with_hint("give a folder as the output");
  }
  return plan;
}

bool is_readable(const Tensor& tensor) {
  if (tensor.problem() != nullptr) return false;
  try {
    tensor.visit_all([](const Run&) {});
    return true;
  } catch (const Error& error) {
    return error.cause() != Cause::kUnreadableTensor;
  }
}

}  // namespace

Error with_exact_exclusions(const Error& error, std::span<const NamedTensor> tensors,
                            Message otherwise) {
  std::vector<std::string> readable;
  std::map<std::string, std::vector<std::string>> unreadable_by_glob;
  for (const auto& [name, tensor] : tensors) {
    if (is_readable(tensor)) {
      readable.push_back(name);
    } else {
      std::string glob = without_numbers(as_glob(name));
      std::ranges::replace(glob, '#', '*');
      unreadable_by_glob[glob].push_back(as_glob(name));
    }
  }
  if (unreadable_by_glob.empty()) return error.with_hint(std::move(otherwise));
  std::vector<std::string> patterns;
  for (const auto& [glob, names] : unreadable_by_glob) {
    // One glob stands for the same tensor of every layer, unless it would take more with it.
    const bool is_exact =
        names.size() > 1 && std::ranges::none_of(readable, std::bind_front(matches_glob, glob));
    for (const std::string& pattern : is_exact ? std::vector{glob} : names)
      patterns.push_back(pattern);
  }
  return error.with_hint(message("leave it out with {}", option::kExclude(patterns)));
}

void note_what_is_left_out(const Checkpoint& checkpoint, WeightsFormat format, Notes& notes) {
  notes.list("left out what is saved with the tensors", top_keys(checkpoint.extras));
  notes.list("left out the files beside it", file_names(checkpoint.side_files));
  if (format != WeightsFormat::kSafetensors) note_lost_metadata(checkpoint, notes);
}

void note_lost_metadata(const Checkpoint& checkpoint, Notes& notes) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : checkpoint.metadata) {
    if (key != "format") keys.push_back(key);
  }
  notes.list("only safetensors have a place for the header's metadata, so these are left out",
             keys);
}

void warn_of_other_weights(std::span<const std::string> others, Job& job) {
  if (others.empty()) return;
  job.warn(formatted("{} also holds {}; transformers loads only one of them", job.folder(),
                     join(others, ", ")));
}

JobReport merge(const Location& checkpoint, const Location& out, const MergeOptions& options,
                const ProcessGroup& processes) {
  const WeightsTarget target = weights_target(resolved_output(out), options);
  Job job(target.folder, processes);
  const Checkpoint source = open_source(checkpoint, options);
  job.add_source(source, options.source);

  Notes notes;
  const auto select = [&](const Checkpoint& from) {
    return select_tensors(from, options.part, options.selection, notes);
  };
  const std::vector<NamedTensor> tensors = select(source);
  if (options.part == Part::kOptimizer)
    notes.add("left out the weights and the optimizer's settings");
  note_what_is_left_out(source, target.format, notes);
  job.report(notes);

  try {
    const Plan plan = plan_files(tensors, source, target, options);
    const auto find_destination = [&] {
      return target.is_file && target.name != model_file_name(target.format)
                 ? files_destination(target.folder, plan)
                 : weights_destination(target.folder, target.name);
    };
    const auto read_afresh = [&] { return select(open_source(checkpoint, options)); };
    job.execute(plan, find_destination, check_weight_files(read_afresh, plan));
    return job.commit(std::ssize(tensors));
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnreadableTensor) throw;
    throw with_exact_exclusions(error, tensors, error.parts().hint);
  }
}

}  // namespace reshard
