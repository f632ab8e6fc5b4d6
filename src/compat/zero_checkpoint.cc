#include "compat/zero_checkpoint.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "containers/json.h"
#include "containers/shard_names.h"
#include "engine/read/replicas.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/files.h"
#include "jobs/convert/merge.h"

namespace reshard {
namespace {

using Kind = Parameter::Kind;

Checkpoint open_deepspeed(const fs::path& path, const SourceOptions& choice, PartsToRead wanted) {
  const Candidate found = locate(path, choice).candidate;
  if (found.format != "deepspeed")
    throw usage_error("{}: it is not DeepSpeed's, but {}", found.path.string(), found.detail);
  try {
    return open_checkpoint(path, choice, std::move(wanted));
  } catch (const Error& error) {
    // Such a hint names an option that DeepSpeed's functions do not have.
    if (!contains(error.hint(), "--")) throw;
    throw error.with_hint("use `reshard merge --part master`, and " + error.hint());
  }
}

/// The order decides which shard a tensor goes into.
void sort_as_deepspeed(Checkpoint& source) {
  std::unordered_map<std::string, int64_t> positions;
  for (const auto& flat :
       deepspeed::flat_layout(deepspeed::template_of(source, deepspeed::kModelTemplate))) {
    for (const deepspeed::NamedShape& entry : flat)
      positions.emplace(entry.name, std::ssize(positions));
  }
  std::ranges::stable_sort(source.parameters, {}, [&](const Parameter& parameter) -> int64_t {
    if (parameter.kind == Kind::kBuffer) return -2;
    if (parameter.kind == Kind::kFrozen) return -1;
    const auto position = positions.find(parameter.optimizer_name);
    return position == positions.end() ? INT64_MAX : position->second;
  });
}

std::vector<NamedTensor> fp32_weights(const fs::path& checkpoint, const SourceOptions& choice,
                                      bool exclude_frozen, Job& job) {
  Checkpoint source = open_deepspeed(checkpoint, choice, {.master = true});
  job.introduce(source);
  std::erase_if(source.parameters, [&](const Parameter& parameter) {
    return parameter.name.ends_with("_extra_state") ||
           (exclude_frozen && parameter.kind == Kind::kFrozen);
  });
  return reading(source.origin.path.string(), [&] {
    for (Parameter& parameter : source.parameters) {
      if (parameter.kind == Kind::kBuffer && parameter.weight &&
          is_floating(parameter.weight->dtype()))
        parameter.weight = parameter.weight->cast(DType::kFloat32);
    }
    sort_as_deepspeed(source);
    return select_tensors(source, Part::kMaster, {.keep_wrappers = true}, job);
  });
}

/// Casts all floating tensors, frozen ones too. safetensors has no ties, so there each name counts.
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

struct Shards {
  std::vector<std::vector<NamedTensor>> contents;
  int64_t size_bytes = 0;
};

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
    std::ranges::move(tied.mapped(), std::back_inserter(open));
    filled += size;
  }
  if (!open.empty()) shards.contents.push_back(std::move(open));
  return shards;
}

Plan plan_of(const std::vector<NamedTensor>& tensors, WeightsFormat format, int64_t max_bytes) {
  const std::string whole = model_file_name(format);
  const Shards shards = shards_of(tensors, max_bytes);
  if (shards.contents.size() < 2) return plan_weight_files(tensors, format, whole, INT64_MAX);

  Plan plan;
  std::map<std::string, std::string> files;
  ShardName name{whole, 0, std::ssize(shards.contents)};
  for (const std::vector<NamedTensor>& shard : shards.contents) {
    ++name.number;
    for (const NamedTensor& named : shard) files.emplace(named.name, name.text());
    std::ranges::move(plan_weight_files(shard, format, name.text(), INT64_MAX).outputs,
                      std::back_inserter(plan.outputs));
  }
  Arena arena;
  const Value weight_map = arena.dict();
  for (const auto& [tensor, file] : files) arena.insert(weight_map, tensor, arena.string(file));
  const Value index =
      arena.dict({{"metadata", arena.dict({{"total_size", arena.integer(shards.size_bytes)}})},
                  {"weight_map", weight_map}});
  plan.outputs.push_back(
      Output::of_text(whole + std::string(kIndexSuffix), to_json(index, JsonStyle::kIndented)));
  return plan;
}

}  // namespace

ZeroFiles zero_files(const fs::path& checkpoint) {
  const Checkpoint source = open_deepspeed(checkpoint, {}, {.kept_degrees = Degrees()});
  const Origin& origin = source.origin;
  const deepspeed::TagFolder tag(Folder::list(origin.path));
  if (!tag.has_optimizer_files())
    throw not_found("{}: it has no zero_pp_rank_*_optim_states.pt files", origin.path.string());
  ZeroFiles files{
      .pp = origin.degrees.pp.value_or(1),
      .tp = origin.degrees.tp.value_or(1),
      .dp = deepspeed::partition_ranks(deepspeed::template_of(source, deepspeed::kModelTemplate))};
  tag.rank_files(files.pp * files.tp, files.dp, /*with_optimizer=*/true);
  for (int64_t data_rank = 0; data_rank < files.dp; ++data_rank) {
    for (int64_t model_rank = 0; model_rank < files.pp * files.tp; ++model_rank)
      files.paths.push_back(tag.optimizer_file(model_rank, data_rank));
  }
  return files;
}

std::vector<NamedTensor> zero_fp32_weights(const fs::path& checkpoint, const SourceOptions& choice,
                                           bool exclude_frozen) {
  Job silent({});
  return with_replicas_checked(
      fp32_weights(lasting_path(checkpoint), choice, exclude_frozen, silent));
}

JobReport zero_to_fp32(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                       bool exclude_frozen, JobSettings settings) {
  settings.force = true;
  Job job(std::move(settings));
  const fs::path folder = resolved_output(out);
  job.recover(folder);
  const WeightsFormat format = options.format.value_or(WeightsFormat::kTorch);
  const std::vector<NamedTensor> tensors =
      as_written(fp32_weights(checkpoint, options.source, exclude_frozen, job),
                 options.selection.dtype.value_or(DType::kFloat32), format);
  const Plan plan = reading(checkpoint.string(), [&] {
    return plan_of(tensors, format, options.max_shard_bytes.value_or(INT64_MAX));
  });

  // The output often goes beside the Trainer's own weights, which are not ours to remove.
  const WeightsFormat other =
      format == WeightsFormat::kTorch ? WeightsFormat::kSafetensors : WeightsFormat::kTorch;
  if (const auto others = weight_files_in(folder, model_file_name(other)); !others.empty()) {
    job.warn(formatted("{} also holds {}; transformers loads only one of them", out.string(),
                       join(others, ", ")));
  }
  job.write(plan,
            [&] { return Destination{folder, weight_files_in(folder, model_file_name(format))}; });
  return std::move(job).finish(std::ssize(tensors));
}

}  // namespace reshard
