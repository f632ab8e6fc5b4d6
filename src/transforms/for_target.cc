#include "transforms/for_target.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "models/adapter_base.h"
#include "models/megatron/args.h"
#include "state/adam.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"
#include "state/scheduler.h"
#include "transforms/respell.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

/// For each group, the names of its members in a form that all saves of a model share.
std::vector<std::set<std::string>> members_of(const Optimizer& optimizer) {
  std::vector<std::set<std::string>> groups;
  for (const OptimizerGroup& group : optimizer.groups) {
    std::set<std::string>& names = groups.emplace_back();
    for (const std::string& member : group.members) names.insert(common_adapter_name(member));
  }
  return groups;
}

Error regrouping_error(const Checkpoint& job, std::string_view problem) {
  return usage_error("{}: the optimizer's groups cannot become those of this job, since {}",
                     job.origin.path, problem)
      .with_hint(
          message("give the job the source's groups, or pass {}", option::kOptimizer(false)));
}

/// Sorts the parameters into the groups of `job`, since torch loads groups by their position. Each
/// parameter keeps the settings that it had. Throws if a group would mix settings.
void take_groups_of(const Checkpoint& job, Checkpoint& checkpoint) {
  if (!job.optimizer || !checkpoint.optimizer || job.optimizer->groups.empty()) return;
  Optimizer& optimizer = *checkpoint.optimizer;
  const std::vector<OptimizerGroup>& job_groups = job.optimizer->groups;
  const std::vector<std::set<std::string>> job_names = members_of(*job.optimizer);
  std::unordered_map<std::string, size_t> places;
  for (size_t i = 0; i < job_names.size(); ++i) {
    for (const std::string& name : job_names[i]) places.emplace(name, i);
  }
  const std::vector<std::set<std::string>> own_names = members_of(optimizer);
  const auto is_placed = [&](const std::set<std::string>& names) {
    return std::ranges::all_of(names,
                               [&](const std::string& name) { return places.contains(name); });
  };
  if (own_names == job_names) return;
  if (!optimizer.has_names || !job.optimizer->has_names ||
      !std::ranges::all_of(own_names, is_placed)) {
    if (optimizer.groups.size() == job_groups.size()) return;
    throw regrouping_error(
        job, formatted("it has {} for {}, and not all parameters can be found in them",
                       job_groups.size(), optimizer.groups.size()));
  }

  // A group that gets no members keeps the job's settings.
  std::vector<OptimizerGroup> groups;
  for (const OptimizerGroup& group : job_groups) groups.push_back({group.settings});
  std::vector<size_t> sources(groups.size(), 0);
  for (size_t source = 0; source < optimizer.groups.size(); ++source) {
    const OptimizerGroup& old = optimizer.groups[source];
    for (const std::string& member : old.members) {
      const size_t place = places.at(common_adapter_name(member));
      OptimizerGroup& group = groups[place];
      if (group.members.empty()) {
        group.settings = old.settings;
      } else if (sources[place] != source) {
        const auto shared =
            shared_settings(group.settings, old.settings, job_groups[place].settings.root);
        if (!shared)
          throw regrouping_error(
              job, formatted("'{}' and '{}' have different settings", group.members[0], member));
        group.settings = *shared;
      }
      group.members.push_back(member);
      sources[place] = source;
    }
  }
  const size_t old_count = std::exchange(optimizer.groups, std::move(groups)).size();
  optimizer.as_saved.clear();
  follow_new_groups(checkpoint, old_count, sources);
  checkpoint.notes.add(
      "sorted the parameters into the new job's groups; each keeps the source's settings, such as "
      "its weight decay");
}

/// Under mixed precision, PyTorch's own weights are the float32 ones.
void take_master_weights(Checkpoint& source) {
  if (!source.optimizer || source.master_weights().empty()) return;
  for (Parameter& parameter : source.parameters) {
    if (parameter.master && parameter.weight)
      parameter.weight = std::exchange(parameter.master, std::nullopt);
  }
  source.notes.add("the weights are the optimizer's float32 master weights");
}

bool is_plain_pytorch(const Origin& origin) {
  return origin.format.framework != Framework::kDeepSpeed &&
         origin.format.framework != Framework::kMegatron;
}

void adapt_groups(Checkpoint& source, const Checkpoint* like) {
  if (like != nullptr && like->optimizer && is_plain_pytorch(like->origin)) {
    take_groups_of(*like, source);
  } else if (source.origin.format.framework == Framework::kDeepSpeed &&
             source.side_file("trainer_state.json") &&
             source.optimizer.value().groups.size() == 1) {
    source.notes.warn(
        message("the optimizer has one group, and the Trainer's own has two; for that, pass {} "
                "with a save of the new job",
                option::kLike));
  }
}

/// Fits Adam's state to the new job. That job has the Adam `of_like` if one is given. Otherwise it
/// keeps the source's Adam if the format stays the same, and has torch's if the format changes.
void adapt_adam(Checkpoint& source, const FormatInfo& target,
                const std::optional<AdamForm>& of_like) {
  if (!of_like && source.origin.format == target) return;
  copy_steps_from_groups(source);
  AdamForm form = of_like.value_or(AdamForm());
  if (!of_like && is_plain_pytorch(source.origin)) {
    // A PyTorch job may well use another Adam than torch's, so its settings are not refused.
    form.reads_bias_correction =
        std::ranges::any_of(source.optimizer.value().groups, [](const OptimizerGroup& group) {
          return group.settings.root.find("bias_correction").has_value();
        });
  }
  fit_adam(source, form);
}

/// Without scheduler.pt, the Trainer leaves the optimizer unloaded and does not say so.
void adapt_scheduler_to_pytorch(Checkpoint& source, const FormatInfo& target) {
  const bool needs_file = target.is_of_accelerate && !source.origin.format.is_of_accelerate;
  if (is_plain_pytorch(source.origin) && (!needs_file || source.side_file("scheduler.pt"))) return;
  const SchedulerKind kind = scheduler_kind(source);
  const bool is_portable = kind == SchedulerKind::kTorch || kind == SchedulerKind::kOther;
  if (kind == SchedulerKind::kDeepSpeed || (needs_file && !is_portable)) {
    translate_scheduler(source, SchedulerKind::kTorch);
  } else if (needs_file && source.side_file("scheduler.bin") && !source.side_file("scheduler.pt")) {
    move_scheduler_into_tree(source);
  }
}

}  // namespace

Checkpoint adapt_to_pytorch(Checkpoint source, const FormatInfo& target, const Checkpoint* like,
                            const Translation& translation) {
  const bool is_translated = translation.like != nullptr && has_foreign_names(source);
  if (is_translated) {
    translate_for_transformers(source, translation);
    fill_side_files(source, *translation.like);
  }
  const bool tells_names = spell_for_job(source, translation.like, is_translated);
  if (!is_translated) {
    const bool tells_adam =
        source.optimizer && translation.like != nullptr && AdamForm::of(*translation.like);
    refuse_translation_options(
        source,
        {tells_names || tells_adam || translation.is_like_of_use ? nullptr : translation.like,
         translation.vocabulary});
  }
  require_settings(source);
  take_master_weights(source);
  leave_out_megatron_objects(source);
  if (!source.optimizer) return source;
  adapt_groups(source, like);
  adapt_adam(source, target, like != nullptr ? AdamForm::of(*like) : std::nullopt);
  adapt_scheduler_to_pytorch(source, target);
  return source;
}

void leave_out_megatron_objects(Checkpoint& source) {
  if (source.origin.format.framework != Framework::kMegatron) return;
  std::erase_if(source.extras, [](const Leaf& leaf) {
    return !leaf.path.empty() && leaf.path[0].text.starts_with("rerun_state");
  });
  if (const Settings args = args_of(source); args.has("num_attention_heads"))
    source.set_extra("args", portable_args(args));
}

void refuse_optimizer(const Checkpoint& source, std::string_view reason) {
  if (!source.optimizer) return;
  throw unsupported("{}: the optimizer's state cannot be carried, since {}", source.origin.path,
                    reason)
      .with_hint(message("pass {}", option::kOptimizer(false)));
}

void require_settings(const Checkpoint& source) {
  const auto is_blank = [](const OptimizerGroup& group) {
    return group.settings.root.fields().empty();
  };
  if (source.origin.format.framework != Framework::kDeepSpeed || !source.optimizer ||
      std::ranges::none_of(source.optimizer->groups, is_blank))
    return;
  throw ambiguous(
      "{}: it lacks the settings of the optimizer's groups, as a save with elastic_checkpoint does",
      source.origin.path)
      .with_hint(message("pass {} and {} with a checkpoint that has them, or {}",
                         option::kTo("deepspeed"), option::kLike, option::kOptimizer(false)));
}

void refuse_translation_options(const Checkpoint& source, const Translation& translation) {
  if (translation.like == nullptr && !translation.vocabulary) return;
  throw usage_error("{}: {} has no effect, since its names need no translation", source.origin.path,
                    translation.vocabulary ? option::kVocabSize : option::kLike);
}

}  // namespace reshard
