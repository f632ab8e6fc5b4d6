#include "formats/deepspeed/float32.h"

#include <algorithm>

#include "base/text.h"
#include "containers/torch/rebuild.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/job.h"
#include "formats/deepspeed/patterns.h"
#include "models/precision.h"
#include "state/names.h"
#include "state/parameters.h"

namespace reshard::deepspeed {
namespace {

using Names = std::unordered_set<std::string>;

bool is_stage3_save(const Checkpoint& checkpoint) {
  return zero_config(model_file_of(checkpoint)).number("stage") == 3;
}

/// The parameters that a save of a 16-bit job kept in float32. If all trained parameters are
/// float32, as peft's adapters can be, only the frozen ones count.
Names float32_names_in(const Checkpoint& saved) {
  if (training_dtype(model_file_of(saved)) == DType::kFloat32) return {};
  const bool trains_narrow = std::ranges::any_of(saved.parameters, [](const Parameter& one) {
    return one.weight && !one.optimizer_name.empty() && is_narrow_float(*one.weight);
  });
  Names names;
  for (const Parameter& one : saved.parameters) {
    if (one.weight && one.weight->dtype() == DType::kFloat32 &&
        (trains_narrow || one.kind == Parameter::Kind::kFrozen))
      names.insert(without_wrappers(one.name));
  }
  return names;
}

/// In keep_in_fp32_modules a star stands for any text, and a pattern may match anywhere.
Patterns patterns_in(Value list) {
  Patterns patterns;
  for (const Value pattern : list.items())
    patterns.add(".*(" + join(split(pattern.text(), '*'), ".*") + ")");
  return patterns;
}

bool is_before_release_20(const Settings& model_file) {
  const std::vector<std::string> numbers = split(model_file.text("ds_version"), '.');
  return numbers.size() > 1 && numbers[0] == "0" && parse_count(numbers[1]) < 20;
}

/// Tells whether the job keeps a parameter in float32. Its name has no wrappers.
std::function<bool(const Parameter&)> float32_filter(const Checkpoint& source,
                                                     const WriteOptions& options, DType dtype) {
  const auto among = [](Names names) {
    return [names = std::move(names)](const Parameter& one) { return names.contains(one.name); };
  };
  if (options.like && is_stage3_save(*options.like)) return among(float32_names_in(*options.like));
  const Settings job = model_file_of_job(source, options);
  const Value listed = job.section("ds_config").section("data_types").get("keep_in_fp32_modules");
  if (listed.is_sequence())
    return
        [patterns = patterns_in(listed)](const Parameter& one) { return patterns.match(one.name); };

  Names saved = float32_names_in(source);
  const std::optional<Location> config = source.side_file("config.json");
  const bool shows_them = is_stage3_save(source) && training_dtype(model_file_of(source)) == dtype;
  if (!config || shows_them || is_before_release_20(job)) return among(std::move(saved));

  return [saved = std::move(saved), dtype,
          of_model = Float32Tensors(source, Settings::from_json(*config))](const Parameter& one) {
    return saved.contains(one.name) || of_model.is_listed(one, dtype);
  };
}

}  // namespace

Names kept_in_float32(const Checkpoint& source, const WriteOptions& options, DType dtype) {
  const Settings zero = zero_config(model_file_of_job(source, options));
  const bool is_stage3 = options.zero.stage ? options.zero.stage == 3 : zero.number("stage") == 3;
  if (width_of(dtype) != 2 || !is_stage3 || offloads(zero, "offload_param")) return {};
  const auto is_kept = float32_filter(source, options, dtype);
  Names names;
  for (const Parameter& one : source.parameters) {
    if (one.weight && is_floating(one.weight->dtype()) && one.kind != Parameter::Kind::kBuffer &&
        is_kept({.name = without_wrappers(one.name), .weight = one.weight}))
      names.insert(one.name);
  }
  return names;
}

std::optional<std::string> restore_group_order(std::span<OptimizerGroup> groups,
                                               const Settings& model_file) {
  if (groups.empty() || zero_config(model_file).number("stage") != 3) return std::nullopt;
  // The empty placeholders in the model file show each weight's position and original dtype.
  std::unordered_map<std::string, size_t> positions;
  Names float32;
  TensorRebuilder rebuilder(model_file.where());
  for (const auto& [key, saved] : model_file.get("module").fields()) {
    if (!key.is(Value::Kind::kString) || !is_tensor_call(saved)) continue;
    const std::string name = without_wrappers(key.text());
    positions.emplace(name, positions.size());
    if (rebuilder.rebuild(saved, name).dtype() == DType::kFloat32) float32.insert(name);
  }
  const auto position = [&](const std::string& name) {
    const auto found = positions.find(without_wrappers(name));
    return found == positions.end() ? positions.size() : found->second;
  };
  const auto is_float32 = [&](const std::string& name) {
    return float32.contains(without_wrappers(name));
  };
  std::optional<std::string> unplaced;
  for (OptimizerGroup& group : groups) {
    std::vector<std::string>& names = group.members;
    const auto wide = std::ranges::find_if(names, is_float32);
    if (wide == names.begin() || wide == names.end() || !std::all_of(wide, names.end(), is_float32))
      continue;
    if (std::ranges::is_sorted(names.begin(), wide, {}, position) &&
        std::ranges::is_sorted(wide, names.end(), {}, position)) {
      std::ranges::inplace_merge(names, wide, {}, position);
    } else {
      unplaced = *wide;
    }
  }
  return unplaced;
}

void require_group_order(const Checkpoint& source) {
  if (!source.optimizer) return;
  std::vector<OptimizerGroup> groups = source.optimizer->groups;
  const auto unplaced = restore_group_order(groups, model_file_of(source));
  if (!unplaced) return;
  throw ambiguous(
      "{}: stage 3 moved the float32 '{}' to the end of a group that is not in the model's order, "
      "so its place there is unknown",
      source.origin.path, *unplaced)
      .with_hint(message("pass {} with a checkpoint of the job that is to resume", option::kLike));
}

}  // namespace reshard::deepspeed
