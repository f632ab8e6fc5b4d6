#include "transforms/for_target.h"

#include <algorithm>

#include "base/text.h"
#include "models/experts.h"
#include "models/megatron/args.h"
#include "state/adam.h"
#include "state/parameters.h"
#include "state/scheduler.h"
#include "transforms/regroup.h"
#include "transforms/side_base.h"

namespace reshard {
namespace {

void stack_published_experts(Checkpoint& source) {
  std::optional<std::vector<Parameter>> parameters = with_stacked_experts(source);
  if (!parameters) return;
  source.parameters = std::move(*parameters);
  follow_new_names(source);
  source.notes.add("stacked each layer's experts, as transformers 5 runs them");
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

/// A job that loads the whole tree would need Megatron for these.
void leave_out_megatron_objects(Checkpoint& source) {
  if (source.origin.format.framework != Framework::kMegatron) return;
  std::erase_if(source.extras, [](const Leaf& leaf) {
    return !leaf.path.empty() && leaf.path[0].text.starts_with("rerun_state");
  });
  if (const Settings args = args_of(source); args.has("num_attention_heads"))
    source.set_extra("args", portable_args(args));
}

bool is_pytorchs(const Origin& origin) {
  return origin.format.framework != Framework::kDeepSpeed &&
         origin.format.framework != Framework::kMegatron;
}

void adapt_groups(Checkpoint& source, const Checkpoint* like) {
  if (like != nullptr && like->optimizer && is_pytorchs(like->origin)) {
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

/// A job that stays in one format keeps its optimizer. Any other has torch's, or that of --like.
void adapt_adam(Checkpoint& source, const FormatInfo& target,
                const std::optional<AdamForm>& of_like) {
  if (!of_like && source.origin.format == target) return;
  copy_steps_from_groups(source);
  AdamForm form = of_like.value_or(AdamForm());
  if (!of_like && is_pytorchs(source.origin)) {
    // It may well keep an Adam that is not torch's, so its settings are not refused.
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
  if (is_pytorchs(source.origin) && (!needs_file || source.side_file("scheduler.pt"))) return;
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
  } else {
    const bool tells_adam =
        source.optimizer && translation.like != nullptr && AdamForm::of(*translation.like);
    refuse_translation_options(source,
                               {tells_adam ? nullptr : translation.like, translation.vocabulary});
  }
  require_settings(source);
  take_master_weights(source);
  leave_out_megatron_objects(source);
  if (!source.optimizer || is_translated) stack_published_experts(source);
  if (!source.optimizer) return source;
  adapt_groups(source, like);
  adapt_adam(source, target, like != nullptr ? AdamForm::of(*like) : std::nullopt);
  adapt_scheduler_to_pytorch(source, target);
  return source;
}

void refuse_optimizer(const Checkpoint& source, std::string_view reason) {
  if (!source.optimizer) return;
  throw unsupported("{}: the optimizer's state cannot be carried, since {}", source.origin.path,
                    reason)
      .with_hint(message("pass {}", option::kOptimizer(false)));
}

/// DeepSpeed's elastic_checkpoint saves no learning rates or other settings.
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
