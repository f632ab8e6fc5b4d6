#include "formats/deepspeed/write/write.h"

#include <algorithm>

#include "base/text.h"
#include "engine/read/gather.h"
#include "formats/deepspeed/driver.h"
#include "formats/deepspeed/files.h"
#include "formats/deepspeed/float32.h"
#include "formats/deepspeed/read/read.h"
#include "formats/deepspeed/unknown_layout.h"
#include "state/names.h"
#include "state/parameters.h"
#include "state/training_step.h"
#include "transforms/side_files.h"

namespace reshard::deepspeed {
namespace {

/// What is needed to lay out any rank's file. The outputs share it, and are laid out when written.
struct Ranks {
  ResumingJob job;
  std::vector<Checkpoint> models;
  std::vector<std::vector<Flat>> flats;
};

std::string tag_for(const Checkpoint& checkpoint) {
  if (checkpoint.origin.format == kDeepSpeedFormat)
    return replaced(own_name(checkpoint.origin.path), "_universal", "");
  return formatted("global_step{}", training_step(checkpoint).value_or(0));
}

/// Stage 3 restores an untrained parameter only if the job has frozen it and the file lists it.
void require_untrained_listed(const Checkpoint& model, const std::optional<Checkpoint>& like) {
  const Settings model_file = model_file_of(model);
  const Value listed = model_file.get("frozen_param_shapes");
  const Value listed_in_like = like ? model_file_of(*like).get("frozen_param_shapes") : Value();
  std::unordered_set<const void*> restored;
  for (const Parameter& one : model.parameters) {
    if (one.weight && (listed.find(one.name) || listed_in_like.find(one.name)))
      restored.insert(one.weight->identity());
  }
  std::vector<std::string> names;
  for (const Parameter& one : model.parameters) {
    if (one.kind == Parameter::Kind::kFrozen && one.weight &&
        !restored.contains(one.weight->identity()))
      names.push_back(one.name);
  }
  if (names.empty() || (listed.is_none() && !excludes_frozen(model_file))) return;
  if (listed.is_none()) {
    throw unsupported("it was saved without its frozen weights, so stage 3 has no place for these:")
        .with_details(names)
        .with_hint(message("leave them out with {}", option::kExclude));
  }
  throw ambiguous(
      "these are neither frozen nor in the optimizer, so stage 3 would silently not load them:")
      .with_details(names)
      .with_hint(message("pass {}, or freeze them in the job and pass {} with a checkpoint of it",
                         option::kZeroStage(2), option::kLike));
}

void require_possible(const Checkpoint& source, const ResumingJob& job) {
  const Settings model_file = model_file_of(source);
  if (is_pipeline(model_file) && job.zero_stage > 1)
    throw usage_error("DeepSpeed runs a pipeline only up to ZeRO stage 1, not {}", job.zero_stage);
  if (model_file.has("num_experts") && job.is_stage3())
    throw usage_error("DeepSpeed does not run MoE layers under ZeRO stage 3");
}

/// The groups of the job, for a model without an optimizer. Empty unless a save of the job, or else
/// the source, lists all that is trained.
std::vector<OptimizerGroup> groups_of_job(const Checkpoint& model,
                                          const std::optional<Checkpoint>& like) {
  std::unordered_map<std::string, std::string> trained;
  for (const Parameter& one : model.parameters) {
    if (!one.optimizer_name.empty())
      trained.emplace(without_wrappers(one.optimizer_name), one.optimizer_name);
  }
  std::vector<OptimizerGroup> groups = bare_groups_of(like ? *like : model);
  for (OptimizerGroup& group : groups) {
    for (const std::string& name : std::exchange(group.members, {})) {
      if (const auto own = trained.extract(without_wrappers(name)))
        group.members.push_back(own.mapped());
    }
  }
  return trained.empty() ? groups : std::vector<OptimizerGroup>();
}

/// Release 0.20 takes the weights from the optimizer's files even with load_optimizer_states=False.
/// It copies them by position, so below stage 3 they are written only if the groups are known.
std::vector<Flat> flats_without_optimizer(Checkpoint& model, const ResumingJob& job,
                                          const WriteOptions& options, WritePlan& result) {
  const bool has_plain_zero = job.zero_stage > 0 && !zenflow_in(job.fields);
  const std::vector<OptimizerGroup> groups =
      has_plain_zero ? groups_of_job(model, options.like) : std::vector<OptimizerGroup>();
  if (groups.empty() && !job.is_stage3()) {
    result.notes.add("without an optimizer, load it with load_module_only=True");
    return {};
  }
  result.notes.add("without an optimizer, load it with load_optimizer_states=False");
  if (groups.empty()) {
    result.notes.add(
        message("DeepSpeed 0.20 loads by position: give its optimizer one group in the model's "
                "order, or pass {} with a checkpoint of the job",
                option::kLike));
  }
  for (Parameter& one : model.parameters) {
    if (one.weight && !one.master && !one.optimizer_name.empty())
      one.master = one.weight->cast(DType::kFloat32);
  }
  return flats_of(model, groups, job);
}

/// ZeRO has one step counter for a whole flat tensor, so its parameters must agree.
void require_one_step(const Flat& flat) {
  std::optional<Tensor> first;
  for (const Parameter* member : flat.members[0]) {
    const std::optional<Tensor> step = find_slot(*member, "step");
    if (!first) first = step;
    if (!step || !first || step->identity() == first->identity() ||
        read_numbers(*step) == read_numbers(*first))
      continue;
    throw unsupported(
        "'{}' has taken another number of steps than the rest of its group, which ZeRO cannot "
        "express",
        member->optimizer_name)
        .with_hint(message("pass {}", option::kOptimizer(false)));
  }
}

/// A flat tensor has moments for all of its parameters or for none. Zeros would not do for those
/// that lack them, since Adam would take them for old averages and make steps that are too large.
void require_all_moments(const Flat& flat) {
  const auto has_state = [](const Parameter* member) { return !member->slots.empty(); };
  if (std::ranges::none_of(flat.members[0], has_state)) return;
  std::vector<std::string> names;
  for (const Parameter* member : flat.members[0]) {
    if (!has_state(member)) names.push_back(member->optimizer_name);
  }
  if (names.empty()) return;
  throw unsupported(
      "these have no saved moments, as after Twin-Flow (an offload ratio below 1), but would share "
      "a flat tensor with parameters that have:")
      .with_details(names)
      .with_hint(message("keep the source's layout, or pass {}", option::kOptimizer(false)));
}

/// In stages 1 and 2, Muon wants whole matrices on each rank that has a part of them.
void require_no_muon(const Checkpoint& model, const ResumingJob& job) {
  if (!model.optimizer || job.is_stage3() || job.data_ranks == 1) return;
  for (const OptimizerGroup& group : model.optimizer->groups) {
    if (Settings(group.settings, "").is_set("use_muon"))
      throw unsupported("Muon's state cannot be written for several ranks of stage 1 or 2")
          .with_hint(message("pass {}", option::kOptimizer(false)));
  }
}

/// The source's folder, if its optimizer files have an unknown key and so must be copied as they
/// are. Throws if the job needs another layout.
std::optional<TagFolder> files_to_copy(const Checkpoint& source, const ResumingJob& job) {
  for (const Checkpoint& rank : source.model_ranks) {
    const std::optional<Error> unknown = unknown_key_in(rank);
    if (!unknown || (!source.optimizer && !job.is_stage3())) continue;
    const Settings model_file = model_file_of(rank);
    if (!source.optimizer || uses_mics(model_file)) throw Error(*unknown);
    const ResumingJob saved = ResumingJob::of(source, {.dp = partition_ranks(model_file)});
    const auto layout_of = [](const ResumingJob& one) {
      return std::tie(one.data_ranks, one.zero_stage, one.has_bf16_optimizer, one.sub_group_size,
                      one.is_round_robin);
    };
    if (layout_of(job) != layout_of(saved)) throw Error(*unknown);
    return TagFolder(Folder::list(source.origin.path));
  }
  return std::nullopt;
}

void add_rank_files(const std::shared_ptr<const Ranks>& ranks, int64_t model_rank, const Path& tag,
                    const std::optional<TagFolder>& copied, Plan& plan) {
  const ResumingJob& job = ranks->job;
  const auto add = [&](const std::string& name, int64_t data_rank, auto lay_out_file) {
    const auto lay_out = [=] {
      return lay_out_file(ranks->models[model_rank], ranks->flats[model_rank], ranks->job,
                          data_rank);
    };
    plan.outputs.push_back({tag / name, lay_out().size_bytes(), lay_out});
  };
  const bool repeats_model_file = !has_frozen_weights(ranks->models[model_rank]);
  std::optional<Output> repeated;
  for (int64_t data_rank = 0; data_rank < job.data_ranks; ++data_rank) {
    const RankName name{model_rank, data_rank};
    if (job.is_stage3() && data_rank > 0 && repeats_model_file) {
      if (!repeated)
        repeated = Output::of("", lay_out_model_file(ranks->models[model_rank],
                                                     ranks->flats[model_rank], job, data_rank));
      plan.outputs.emplace_back(*repeated).name = tag / name.model_file();
    } else if (job.is_stage3()) {
      add(name.model_file(), data_rank, lay_out_model_file);
    } else if (data_rank == 0) {
      add(RankName{model_rank}.model_file(), 0, lay_out_model_file);
    }
    const std::string file = name.optimizer_file(job.dtype == DType::kBFloat16 ? "bf16_" : "");
    if (copied) {
      plan.outputs.emplace_back(copy_of(copied->optimizer_file(model_rank, data_rank))).name =
          tag / file;
    } else if (!ranks->flats[model_rank].empty()) {
      add(file, data_rank, lay_out_optimizer_file);
    }
  }
}

}  // namespace

WritePlan write_deepspeed(const Checkpoint& checkpoint, const WriteOptions& options) {
  WritePlan result;
  const auto ranks =
      std::make_shared<Ranks>(Ranks{ResumingJob::of(checkpoint, options), checkpoint.model_ranks});
  const ResumingJob& job = ranks->job;
  require_possible(checkpoint, job);
  const std::optional<TagFolder> copied = files_to_copy(checkpoint, job);
  if (!options.like && job.float32_parameters.empty()) require_group_order(checkpoint);
  if (uses_mics(model_file_of(checkpoint)))
    result.notes.add("the output is for plain stage 3, so resume without mics_shard_size");
  if (ranks->models.empty()) {
    Checkpoint whole = checkpoint;
    if (whole.origin.format != kDeepSpeedFormat) convert_client_state(whole, options);
    prepare_model(whole, options, result.notes);
    ranks->models = split_for(job, std::move(whole), options, result.notes);
  }
  if (job.is_stage3()) require_untrained_listed(ranks->models[0], options.like);
  for (Checkpoint& model : ranks->models) {
    ranks->flats.push_back(checkpoint.optimizer
                               ? flats_of(model, model.optimizer.value().groups, job)
                               : flats_without_optimizer(model, job, options, result));
    if (job.is_stage3() && ranks->flats.back().empty()) {
      throw ambiguous("{}: nothing tells which of its tensors are trained, and stage 3 needs some",
                      checkpoint.origin.path)
          .with_hint(
              message("pass {}, whose model file has the weights whole", option::kZeroStage(2)));
    }
    std::ranges::for_each(ranks->flats.back(), require_all_moments);
    std::ranges::for_each(ranks->flats.back(), require_one_step);
    require_no_muon(model, job);
    result.tensors += std::ssize(model.weights()) + std::ssize(model.optimizer_state());
  }

  carry_side_files(checkpoint, options, result);
  if (checkpoint.origin.format != kDeepSpeedFormat) fit_scheduler_file(checkpoint, result.plan);
  add_scheduler_file(checkpoint, ranks->models[0], options, result.plan);
  const std::string tag = tag_for(checkpoint);
  for (Output& output : layer_and_expert_files(ranks->models, job)) {
    output.name = Path(tag) / output.name;
    result.plan.outputs.push_back(std::move(output));
  }
  for (int64_t rank = 0; rank < std::ssize(ranks->models); ++rank)
    add_rank_files(ranks, rank, tag, copied, result.plan);
  result.plan.outputs.push_back(Output::of_text("latest", tag));
  return result;
}

}  // namespace reshard::deepspeed
