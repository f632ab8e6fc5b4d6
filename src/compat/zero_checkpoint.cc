#include "compat/zero_checkpoint.h"

#include <algorithm>

#include "engine/read/replicas.h"
#include "jobs/convert/merge.h"

namespace reshard {
namespace {

using Kind = Parameter::Kind;

Checkpoint open_deepspeed(const Location& path, PartsToRead parts) {
  const Located located = locate(path, {});
  const Candidate& found = located.candidate;
  if (found.format.framework != Framework::kDeepSpeed)
    throw usage_error("{}: it is not DeepSpeed's, but {}", found.path, found.detail);
  try {
    return read_checked(located, {.parts = std::move(parts), .keeps_stored_names = true});
  } catch (const Error& error) {
    // Such a hint names an option that DeepSpeed's functions do not have.
    if (error.options().empty()) throw;
    throw error.with_hint(message("use `reshard merge` with {}, and {}", option::kPart("master"),
                                  error.parts().hint));
  }
}

std::vector<NamedTensor> fp32_weights(Checkpoint& source, bool exclude_frozen) {
  std::erase_if(source.parameters, [&](const Parameter& parameter) {
    return parameter.name.ends_with("_extra_state") ||
           (exclude_frozen && parameter.kind == Kind::kFrozen);
  });
  return reading(source.origin.path, [&] {
    for (Parameter& parameter : source.parameters) {
      if (parameter.kind == Kind::kBuffer && parameter.weight &&
          is_floating(parameter.weight->dtype()))
        parameter.weight = parameter.weight->cast(DType::kFloat32);
    }
    sort_as_zero_to_fp32(source);
    return select_tensors(source, Part::kMaster, {.keep_wrappers = true}, source.notes);
  });
}

/// Casts all floating tensors, even frozen ones. In safetensors each tied name gets its own copy.
std::vector<NamedTensor> as_written(std::vector<NamedTensor> tensors, DType dtype,
                                    WeightsFormat format) {
  // The copy keeps the stored tensors alive, so that no new one takes the identity of an old one.
  const std::vector<NamedTensor> stored = tensors;
  std::unordered_map<const void*, Tensor> casts;
  for (auto& [name, tensor] : tensors) {
    if (is_floating(tensor.dtype()))
      tensor = casts.try_emplace(tensor.identity(), tensor.cast(dtype)).first->second;
    if (format == WeightsFormat::kSafetensors) tensor = tensor.untied();
  }
  return tensors;
}

/// huggingface_hub's rule: a tensor above the limit has a shard to itself, ahead of the one that is
/// being filled, and a tied name goes with the first name and counts for nothing.
Shards shards_of(const std::vector<NamedTensor>& tensors, int64_t max_bytes) {
  std::unordered_map<const void*, std::vector<NamedTensor>> names;
  for (const NamedTensor& named : tensors) names[named.tensor.identity()].push_back(named);
  Shards shards;
  std::vector<NamedTensor> open;
  int64_t filled = 0;
  for (const NamedTensor& named : tensors) {
    auto tied = names.extract(named.tensor.identity());
    if (!tied) continue;
    const int64_t size = named.tensor.size_bytes();
    shards.size_bytes = checked_add(shards.size_bytes, size);
    if (size > max_bytes) {
      shards.contents.push_back(std::move(tied.mapped()));
      continue;
    }
    if (size > max_bytes - filled) {
      shards.contents.push_back(std::exchange(open, {}));
      filled = 0;
    }
    append(open, std::move(tied.mapped()));
    filled += size;
  }
  if (!open.empty()) shards.contents.push_back(std::move(open));
  return shards;
}

}  // namespace

ZeroFiles zero_files(const Location& checkpoint) {
  return zero_files_of(open_deepspeed(checkpoint, {.kept_degrees = Degrees()}));
}

std::vector<NamedTensor> zero_fp32_weights(const Location& checkpoint, bool exclude_frozen) {
  Checkpoint source = open_deepspeed(absolute(checkpoint), {.master = true});
  return with_replicas_checked(fp32_weights(source, exclude_frozen));
}

JobReport zero_to_fp32(const Location& checkpoint, const Location& out, const MergeOptions& options,
                       bool exclude_frozen) {
  const Location folder = resolved_output(out);
  Job job(folder);
  Checkpoint source = open_deepspeed(checkpoint, {.master = true});
  const WeightsFormat format = options.format.value_or(WeightsFormat::kTorch);
  const std::vector<NamedTensor> tensors =
      as_written(fp32_weights(source, exclude_frozen),
                 options.selection.dtype.value_or(DType::kFloat32), format);
  job.add_source(source);
  const Plan plan = reading(checkpoint, [&] {
    Shards shards = shards_of(tensors, options.max_shard_bytes.value_or(INT64_MAX));
    if (shards.contents.size() < 2) shards.contents = {tensors};
    return plan_shards(std::move(shards), format, model_file_name(format));
  });

  // The output often goes beside the Trainer's own weights, which are not ours to remove.
  const WeightsFormat other =
      format == WeightsFormat::kTorch ? WeightsFormat::kSafetensors : WeightsFormat::kTorch;
  warn_of_other_weights(weight_files_in(folder, model_file_name(other)), job);
  job.execute(plan, [&] {
    return Destination{.displaced = weight_files_in(folder, model_file_name(format)),
                       .is_forced = true};
  });
  return job.commit(std::ssize(tensors));
}

}  // namespace reshard
