#include "jobs/adapt.h"

#include <algorithm>

#include "core/text.h"
#include "formats/registry.h"
#include "formats/side_base.h"
#include "formats/side_files.h"
#include "models/decoder/hf_config.h"
#include "models/decoder/translate.h"
#include "models/experts.h"
#include "models/megatron/args.h"
#include "models/names.h"
#include "models/parameters.h"
#include "models/rules/builtin.h"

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

void adapt_to_pytorch(Checkpoint& source, const Translation& translation) {
  const bool is_translated = translation.like != nullptr && has_foreign_names(source);
  if (is_translated) {
    translate_for_transformers(source, translation);
    fill_side_files(source, *translation.like);
  } else {
    refuse_translation_options(source, translation);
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
  } else {
    refuse_translation_options(source, {.like = translation.like});
  }
}

}  // namespace

void adapt_to(Format format, Checkpoint& source, const WriteOptions& options, Job& job) {
  const Translation translation{options.like ? &*options.like : nullptr, options.vocabulary};
  job.report_on(source, [&] {
    switch (target_of(format).framework) {
      case Framework::kTransformers: adapt_to_transformers(source, translation); break;
      case Framework::kPyTorch: adapt_to_pytorch(source, translation); break;
      case Framework::kMegatron: adapt_to_megatron(source, translation); break;
      case Framework::kModelScope: adapt_to_modelscope(source); break;
      case Framework::kDeepSpeed:
        if (!options.like) require_settings(source);
        restore_adapter_names(source);
        break;
    }
  });
}

}  // namespace reshard
