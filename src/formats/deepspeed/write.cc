#include "formats/deepspeed/write.h"

#include <algorithm>
#include <unordered_set>

#include "core/text.h"
#include "engine/gather.h"
#include "formats/deepspeed/adopt.h"
#include "formats/deepspeed/client_state.h"
#include "formats/deepspeed/files.h"
#include "formats/deepspeed/split.h"
#include "formats/deepspeed/write_model.h"
#include "formats/deepspeed/write_state.h"
#include "formats/side_files.h"
#include "models/parameters.h"
#include "models/training_step.h"

namespace reshard {
namespace {

using namespace deepspeed;

/// What the files of all ranks are laid out from, each when its turn comes.
struct Ranks {
  ResumingJob job;
  std::vector<Checkpoint> models;
  std::vector<std::vector<Flat>> flats;
};

std::string tag_for(const Checkpoint& checkpoint) {
  if (checkpoint.origin.format == "deepspeed")
    return replaced(own_name(checkpoint.origin.path), "_universal", "");
  return formatted("global_step{}", training_step(checkpoint).value_or(0));
}

/// Stage 3 restores an untrained parameter only if the job has frozen it and the file lists it.
void require_untrained_listed(const Checkpoint& model, const std::optional<Checkpoint>& like) {
  const Settings model_file = template_of(model, kModelTemplate);
  const Value listed = model_file.get("frozen_param_shapes");
  const Value listed_in_like =
      like ? template_of(*like, kModelTemplate).get("frozen_param_shapes") : Value();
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
        .with_details(std::move(names))
        .with_hint("leave them out with --exclude");
  }
  throw ambiguous(
      "these are neither frozen nor in the optimizer, so stage 3 would silently not load them:")
      .with_details(std::move(names))
      .with_hint(
          "pass --zero-stage 2, or freeze them in the job and pass --like with a checkpoint of it");
}

void require_possible(const Checkpoint& source, const ResumingJob& job) {
  const Settings model_file = template_of(source, kModelTemplate);
  if (is_pipeline(model_file) && job.zero_stage > 1)
    throw usage_error("DeepSpeed runs a pipeline only up to ZeRO stage 1, not {}", job.zero_stage);
  if (model_file.has("num_experts") && job.is_stage3())
    throw usage_error("DeepSpeed does not run MoE layers under ZeRO stage 3");
}

/// ZeRO counts the steps of a whole flat tensor.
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
        .with_hint("pass --no-optimizer");
  }
}

void add_rank_files(const std::shared_ptr<const Ranks>& ranks, int64_t model_rank,
                    const fs::path& tag, Plan& plan) {
  const ResumingJob& job = ranks->job;
  const auto add = [&](const std::string& name, int64_t data_rank, auto lay_out_file) {
    const auto lay_out = [=] {
      return lay_out_file(ranks->models[model_rank], ranks->flats[model_rank], ranks->job,
                          data_rank);
    };
    plan.outputs.push_back({tag / name, lay_out().size_bytes(), lay_out});
  };
  for (int64_t data_rank = 0; data_rank < job.data_ranks; ++data_rank) {
    const RankName name{model_rank, data_rank};
    if (job.is_stage3()) {
      add(name.model_file(), data_rank, lay_out_model_file);
    } else if (data_rank == 0) {
      add(RankName{model_rank}.model_file(), 0, lay_out_model_file);
    }
    if (!ranks->flats[model_rank].empty())
      add(name.optimizer_file(job.dtype == DType::kBFloat16 ? "bf16_" : ""), data_rank,
          lay_out_optimizer_file);
  }
}

}  // namespace

Export write_deepspeed(const Checkpoint& checkpoint, const WriteOptions& options) {
  Export result;
  const auto ranks =
      std::make_shared<Ranks>(Ranks{ResumingJob::of(checkpoint, options), checkpoint.model_ranks});
  const ResumingJob& job = ranks->job;
  require_possible(checkpoint, job);
  if (ranks->models.empty()) {
    Checkpoint whole = checkpoint;
    if (whole.origin.format != "deepspeed") adopt_client_state(whole);
    adopt(whole, options, result);
    ranks->models = split_for(job, std::move(whole), options, result);
  }
  if (job.is_stage3()) require_untrained_listed(ranks->models[0], options.like);
  for (const Checkpoint& model : ranks->models) {
    ranks->flats.push_back(checkpoint.optimizer || job.is_stage3() ? flats_of(model, job)
                                                                   : std::vector<Flat>());
    if (job.is_stage3() && ranks->flats.back().empty()) {
      throw ambiguous("{}: nothing tells which of its tensors are trained, and stage 3 needs some",
                      checkpoint.origin.path.string())
          .with_hint("pass --zero-stage 2, whose model file has the weights whole");
    }
    std::ranges::for_each(ranks->flats.back(), require_one_step);
    result.tensors += std::ssize(model.weights()) + std::ssize(model.optimizer_state());
  }
  if (!checkpoint.optimizer)
    result.notes.emplace_back("without an optimizer, load it with load_optimizer_states=False");

  carry_side_files(checkpoint, options, result);
  if (checkpoint.origin.format != "deepspeed") fit_scheduler_file(checkpoint, result.plan);
  const std::string tag = tag_for(checkpoint);
  for (Output& output : layer_and_expert_files(ranks->models, job)) {
    output.name = fs::path(tag) / output.name;
    result.plan.outputs.push_back(std::move(output));
  }
  for (int64_t rank = 0; rank < std::ssize(ranks->models); ++rank)
    add_rank_files(ranks, rank, tag, result.plan);
  result.plan.outputs.push_back(Output::of_text("latest", tag));
  return result;
}

}  // namespace reshard
