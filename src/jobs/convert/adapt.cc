#include "jobs/convert/adapt.h"

#include <algorithm>

#include "base/text.h"
#include "formats/fsdp/adapter_names.h"
#include "formats/registry.h"
#include "formats/side_base.h"
#include "formats/side_files.h"
#include "models/decoder/hf_config.h"
#include "models/decoder/translate.h"
#include "models/experts.h"
#include "models/megatron/args.h"
#include "models/megatron/run_config.h"
#include "models/rules/builtin.h"
#include "state/adam.h"
#include "state/names.h"
#include "state/parameters.h"
#include "state/scheduler.h"
#include "transforms/regroup.h"

namespace reshard {
namespace {

void stack_published_experts(Checkpoint& source) {
  std::optional<std::vector<Parameter>> parameters = with_stacked_experts(source);
  if (!parameters) return;
  source.parameters = std::move(*parameters);
  follow_new_names(source);
  source.notes.emplace_back("stacked each layer's experts, as transformers 5 runs them");
}

/// Under mixed precision, PyTorch's own weights are the float32 ones.
void take_master_weights(Checkpoint& source) {
  if (!source.optimizer || source.master_weights().empty()) return;
  for (Parameter& parameter : source.parameters) {
    if (parameter.master && parameter.weight)
      parameter.weight = std::exchange(parameter.master, std::nullopt);
  }
  source.notes.emplace_back("the weights are the optimizer's float32 master weights");
}

/// A job that loads the whole tree would need Megatron for these.
void leave_out_megatron_objects(Checkpoint& source) {
  if (!source.origin.format.starts_with("megatron")) return;
  std::erase_if(source.extras, [](const Leaf& leaf) {
    return !leaf.path.empty() && leaf.path[0].text.starts_with("rerun_state");
  });
  if (const Settings args = args_of(source); args.has("num_attention_heads"))
    source.set_extra("args", portable_args(args));
}

void refuse_optimizer(const Checkpoint& source, std::string_view reason) {
  if (!source.optimizer) return;
  throw unsupported("{}: the optimizer's state cannot be carried, since {}",
                    source.origin.path.string(), reason)
      .with_hint("pass --no-optimizer");
}

/// DeepSpeed's elastic_checkpoint saves no learning rates or other settings.
void require_settings(const Checkpoint& source) {
  const auto is_blank = [](const OptimizerGroup& group) {
    return group.settings.root.fields().empty();
  };
  if (source.origin.format != "deepspeed" || !source.optimizer ||
      std::ranges::none_of(source.optimizer->groups, is_blank))
    return;
  throw ambiguous(
      "{}: it lacks the settings of the optimizer's groups, as a save with elastic_checkpoint does",
      source.origin.path.string())
      .with_hint(
          "pass --to deepspeed and --like with a checkpoint that has them, or --no-optimizer");
}

void adapt_to_modelscope(Checkpoint& source) {
  refuse_optimizer(source, "ModelScope's files have no place for it");
  const Family family = family_of(source.parameters);
  if (family == Family::kMegatronCore || family == Family::kMeta || source.origin.format == "hf")
    source.notes.emplace_back(
        "the names stay as they are, and none of ModelScope's own models has those");
}

void refuse_translation_options(const Checkpoint& source, const Translation& translation) {
  if (translation.like == nullptr && !translation.vocabulary) return;
  throw usage_error("{}: {} has no effect, since its names need no translation",
                    source.origin.path.string(),
                    translation.vocabulary ? "--vocab-size" : "--like");
}

/// Megatron's and Meta's names also occur in models that transformers runs under those names, with
/// code of their own. Their config.json says so.
bool runs_under_own_names(const Checkpoint& source, const Checkpoint* like) {
  if (source.origin.format.starts_with("megatron") ||
      is_one_of(source.origin.format, {"modelscope", "meta"}))
    return false;
  std::optional<fs::path> path = source.side_file("config.json");
  if (!path && like != nullptr) path = like->side_file("config.json");
  if (!path || args_of(source).has("num_layers")) return false;
  const Settings config = Settings::from_json(*path);
  return config.has("model_type") && !is_translatable(config.text("model_type")) &&
         (like == nullptr || config.has("auto_map"));
}

void adapt_to_transformers(Checkpoint& source, const Translation& translation) {
  if (has_foreign_names(source) && !runs_under_own_names(source, translation.like)) {
    translate_for_transformers(source, translation);
  } else if (source.origin.format.starts_with("megatron") &&
             (translation.like == nullptr || translation.like->parameters.empty())) {
    throw unsupported("{}: its names are not those of a whole GPT model, and cannot be translated",
                      source.origin.path.string())
        .with_hint("`reshard merge` writes the tensors under the names that they have");
  } else {
    refuse_translation_options(source, {.vocabulary = translation.vocabulary});
  }
  if (translation.like != nullptr) fill_side_files(source, *translation.like);
}

bool is_pytorchs(const Origin& origin) {
  return origin.format != "deepspeed" && !origin.format.starts_with("megatron");
}

void adapt_groups(Checkpoint& source, const std::optional<Checkpoint>& like) {
  if (like && like->optimizer && is_pytorchs(like->origin)) {
    take_groups_of(*like, source);
  } else if (source.origin.format == "deepspeed" && source.side_file("trainer_state.json") &&
             source.optimizer.value().groups.size() == 1) {
    source.warnings.emplace_back(
        "the optimizer has one group, and the Trainer's own has two; for that, pass --like with a "
        "save of the new job");
  }
}

/// A job that stays in one format keeps its optimizer. Any other has torch's, or that of --like.
void adapt_adam(Checkpoint& source, Format format, const std::optional<AdamForm>& of_like) {
  if (!of_like && source.origin.format == target_of(format).name) return;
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
void adapt_scheduler_to_pytorch(Checkpoint& source, Format format) {
  const bool needs_file = format != Format::kDcp && !source.origin.format.starts_with("fsdp");
  if (is_pytorchs(source.origin) && (!needs_file || source.side_file("scheduler.pt"))) return;
  const SchedulerKind kind = scheduler_kind(source);
  const bool is_portable = kind == SchedulerKind::kTorch || kind == SchedulerKind::kOther;
  if (kind == SchedulerKind::kDeepSpeed || (needs_file && !is_portable)) {
    translate_scheduler(source, SchedulerKind::kTorch);
  } else if (needs_file && source.side_file("scheduler.bin") && !source.side_file("scheduler.pt")) {
    move_scheduler_into_tree(source);
  }
}

void adapt_scheduler_to_deepspeed(Checkpoint& source, const WriteOptions& options) {
  using enum SchedulerKind;
  const bool follows_like = options.like && options.like->origin.format == "deepspeed";
  const bool is_foreign = source.origin.format != "deepspeed";
  if (!source.optimizer || (!follows_like && !options.job_config && !is_foreign)) return;
  const SchedulerKind own = scheduler_kind(source);
  SchedulerKind wanted = follows_like ? scheduler_kind(*options.like) : kNone;
  if (options.job_config && options.job_config->has("scheduler")) wanted = kDeepSpeed;
  // Where the job's kind is unknown, the state for torch's serves DeepSpeed's own as well.
  if (wanted == kNone && !follows_like && (own == kDeepSpeed || (own == kMegatron && is_foreign)))
    wanted = kTorch;
  if (wanted != kNone) translate_scheduler(source, wanted);
}

void adapt_to_pytorch(Checkpoint& source, const Translation& translation) {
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
}

/// peft saves a weight without the adapter's name, but DeepSpeed loads it into the live model.
void restore_adapter_names(Checkpoint& source) {
  for (Parameter& parameter : source.parameters) {
    if (parameter.weight && without_adapter_name(parameter.optimizer_name) == parameter.name)
      parameter.name = parameter.optimizer_name;
  }
}

void adapt_to_megatron(Checkpoint& source, const Translation& translation) {
  const bool is_from_megatron = source.origin.format.starts_with("megatron");
  if (!is_from_megatron) refuse_optimizer(source, "its groups are not Megatron's");
  const Family family = family_of(source.parameters);
  const bool has_own_names =
      is_from_megatron || family == Family::kMegatronCore || family == Family::kMegatronLegacy;
  const bool can_be_described =
      translation.like != nullptr || (!is_from_megatron && source.side_file("config.json"));
  if (!has_own_names || (can_be_described && !args_of(source).has("num_layers"))) {
    translate_for_megatron(source, translation);
  } else if (args_of(source).is_set(kFromRunConfigKey) && translation.like != nullptr &&
             translation.like->side_file("config.json")) {
    source.notes.emplace_back(
        "went by the run's own description of the model, and not by that of --like");
  } else if (translation.like != nullptr &&
             !translation.like->origin.format.starts_with("megatron")) {
    refuse_translation_options(source, {.like = translation.like});
  }
}

}  // namespace

void adapt_to(Format format, Checkpoint& source, const WriteOptions& options, Job& job) {
  const Translation translation{options.like ? &*options.like : nullptr, options.vocabulary};
  job.report_on(source, [&] {
    switch (target_of(format).framework) {
      case Framework::kTransformers: adapt_to_transformers(source, translation); break;
      case Framework::kPyTorch:
        adapt_to_pytorch(source, follows_adapter_save(format, source, options)
                                     ? Translation{nullptr, options.vocabulary}
                                     : translation);
        break;
      case Framework::kMegatron: adapt_to_megatron(source, translation); break;
      case Framework::kModelScope: adapt_to_modelscope(source); break;
      case Framework::kDeepSpeed:
        if (!options.like) require_settings(source);
        restore_adapter_names(source);
        adapt_scheduler_to_deepspeed(source, options);
        break;
    }
    if (target_of(format).framework != Framework::kPyTorch || !source.optimizer) return;
    adapt_groups(source, options.like);
    adapt_adam(source, format, options.like ? AdamForm::of(*options.like) : std::nullopt);
    adapt_scheduler_to_pytorch(source, format);
  });
}

}  // namespace reshard
