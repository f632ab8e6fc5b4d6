#include "formats/deepspeed/driver.h"

#include <algorithm>

#include "base/text.h"
#include "containers/torch/file.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/files.h"
#include "formats/deepspeed/job.h"
#include "formats/deepspeed/read/read.h"
#include "formats/deepspeed/write/write.h"
#include "formats/driver.h"
#include "state/names.h"
#include "state/scheduler.h"
#include "transforms/for_target.h"
#include "transforms/respell.h"

namespace reshard {
namespace {

using namespace deepspeed;

/// Tells DeepSpeed's folders from ModelScope's, whose model files have the same name and may have
/// all of the same fields.
bool is_deepspeed_folder(const Folder& folder, std::span<const std::string> members) {
  const auto is_only_deepspeeds = [](const std::string& name) {
    return contains(name, "zero_pp_rank_") || LayerName::parse(name);
  };
  if (std::ranges::any_of(members, is_only_deepspeeds)) return true;
  const auto model = std::ranges::find_if(members, is_model_file);
  if (model == members.end() || folder.has("configuration.json") ||
      is_file(parent_of(folder.path) / "configuration.json"))
    return false;
  try {
    return TorchFile(folder / *model).root().find("ds_version").has_value();
  } catch (const Error&) {
    return is_file(parent_of(folder.path) / "latest");  // Either reader will say what is wrong.
  }
}

std::vector<Candidate> detect_deepspeed(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = kDeepSpeedFormat,
                      .detail = "DeepSpeed",
                      .priority = Candidate::Priority::kTraining};
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members), is_deepspeed_file);
  if (!is_deepspeed_folder(folder, candidate.members)) return {};
  candidate.companions = candidate.members;  // None may be overwritten, even if unread.
  candidate.inner_files = {"fp32.pt", "exp_avg.pt", "exp_avg_sq.pt", "step.pt",
                           "optimizer_state.pt"};
  const Location above = parent_of(folder.path);
  if (is_file(above / "trainer_state.json")) candidate.home = above;
  for (const char* pointer : {kTrackerName, "latest_universal", "latest"})
    follow_pointer(folder, pointer, candidate);
  candidate.read = std::bind_front(read_tag_folder, folder);
  return {candidate};
}

/// peft saves a weight without the adapter's name, but DeepSpeed loads it into the live model.
void restore_adapter_names(Checkpoint& source) {
  for (Parameter& parameter : source.parameters) {
    if (parameter.weight && without_adapter_name(parameter.optimizer_name) == parameter.name)
      parameter.name = parameter.optimizer_name;
  }
}

void adapt_scheduler_to_deepspeed(Checkpoint& source, const WriteOptions& options) {
  using enum SchedulerKind;
  const bool is_foreign = source.origin.format != kDeepSpeedFormat;
  if (!source.optimizer || (!follows_like(options) && !options.job_config && !is_foreign)) return;
  const SchedulerKind own = scheduler_kind(source);
  SchedulerKind needed = follows_like(options) ? scheduler_kind(*options.like) : kNone;
  if (options.job_config && options.job_config->has("scheduler")) needed = kDeepSpeed;
  // If the job's scheduler is unknown, write torch's state, which DeepSpeed's schedulers load too.
  if (needed == kNone && !follows_like(options) &&
      (own == kDeepSpeed || (own == kMegatron && is_foreign)))
    needed = kTorch;
  if (needed != kNone) translate_scheduler(source, needed);
}

Checkpoint adapt_to_deepspeed(Checkpoint source, const WriteOptions& options) {
  if (!options.like) require_settings(source);
  restore_adapter_names(source);
  const Translation translation = options.translation();
  // Megatron-DeepSpeed runs under Megatron's names, so only a job of transformers gets others.
  const bool is_translated = source.origin.format.framework == Framework::kMegatron &&
                             translation.like != nullptr && !has_foreign_names(*translation.like) &&
                             has_foreign_names(source);
  if (is_translated) {
    translate_for_transformers(source, translation);
    leave_out_megatron_objects(source);
  }
  if (source.model_ranks.empty()) spell_for_job(source, translation.like, is_translated);
  adapt_scheduler_to_deepspeed(source, options);
  return source;
}

/// DeepSpeed runs a whole model in one type, and ZeRO keeps all of its state in float32.
Selection fit_casts(Selection selection, const Checkpoint& source, const WriteOptions& options) {
  const DType dtype = selection.dtype.value_or(DType::kFloat32);
  if (dtype != DType::kFloat32 && dtype != DType::kFloat16 && dtype != DType::kBFloat16)
    throw usage_error("DeepSpeed does not train in {}", name_of(dtype))
        .with_hint(message("pass {}, bf16 or fp16", option::kDtype("fp32")));
  if (!selection.dtype_of.empty())
    throw usage_error("{} does not apply to {}, which runs a model in one type", option::kDtypeOf,
                      option::kTo("deepspeed"));
  add_casts_for_job(selection, source, options);
  return selection;
}

}  // namespace

FormatDriver deepspeed_driver() {
  using namespace option;
  return {detect_deepspeed,
          {{.format = kDeepSpeedFormat,
            .id = Format::kDeepSpeed,
            .holds = Target::Holds::kMastersInAnyCase,
            .options = {kDp, kTp, kPp, kStageLayers, kVocabMultiple, kVocabSize, kLike, kZeroStage,
                        kSubGroupSize, kRoundRobin},
            .like_optimizer = PartsToRead::Need::kYes,
            .keeps_model_ranks = true,
            .has_one_dtype = true,
            .read_job_config = read_config,
            .fit_casts = fit_casts,
            .adapt = adapt_to_deepspeed,
            .write = write_deepspeed}}};
}

ZeroFiles zero_files_of(const Checkpoint& source) {
  const Origin& origin = source.origin;
  const TagFolder tag(Folder::list(origin.path));
  if (!tag.has_optimizer_files())
    throw not_found("{}: it has no zero_pp_rank_*_optim_states.pt files", origin.path);
  ZeroFiles files{.pp = origin.degrees.pp.value_or(1),
                  .tp = origin.degrees.tp.value_or(1),
                  .dp = partition_ranks(model_file_of(source))};
  tag.rank_files(files.pp * files.tp, files.dp, /*with_optimizer=*/true);
  for (int64_t data_rank = 0; data_rank < files.dp; ++data_rank) {
    for (int64_t model_rank = 0; model_rank < files.pp * files.tp; ++model_rank)
      files.paths.push_back(tag.optimizer_file(model_rank, data_rank));
  }
  return files;
}

void sort_as_zero_to_fp32(Checkpoint& source) {
  std::unordered_map<std::string, int64_t> positions;
  for (const auto& flat : flat_layout(model_file_of(source))) {
    for (const NamedShape& entry : flat) positions.emplace(entry.name, std::ssize(positions));
  }
  std::ranges::stable_sort(source.parameters, {}, [&](const Parameter& parameter) -> int64_t {
    if (parameter.kind == Parameter::Kind::kBuffer) return -2;
    if (parameter.kind == Parameter::Kind::kFrozen) return -1;
    const auto position = positions.find(parameter.optimizer_name);
    return position == positions.end() ? INT64_MAX : position->second;
  });
}

}  // namespace reshard
