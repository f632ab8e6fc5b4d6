#include "transforms/description.h"

#include "models/families/choice.h"
#include "models/families/other_sources.h"
#include "models/megatron/args.h"
#include "models/megatron/model_args.h"
#include "models/megatron/settings.h"
#include "models/rules/builtin.h"

namespace reshard {
namespace {

std::optional<Settings> find_json(const Checkpoint* checkpoint, std::string_view name) {
  if (checkpoint == nullptr) return std::nullopt;
  const bool is_there =
      checkpoint->side_file(name) || (name == "config.json" && checkpoint->config);
  return is_there ? std::optional(json_beside(*checkpoint, name)) : std::nullopt;
}

void require_translatable(const Architecture& model, const Message& hint) {
  if (model.refused_settings.empty()) return;
  throw unsupported("{}: these settings change what the weights mean, and cannot be translated:",
                    model.source)
      .with_details(model.refused_settings)
      .with_hint(hint);
}

/// Gives `recorded` what it lacks of `described`. Throws if the two disagree.
Architecture completed(Architecture recorded, const Architecture& described,
                       std::span<const std::string> ignored) {
  const Discrepancies found = differences(recorded, described);
  if (const std::vector<std::string> lines = heeded(found, ignored); !lines.empty()) {
    throw usage_error("{}: it describes another model:", described.source)
        .with_details(lines)
        .with_hint(hint_for(found, recorded));
  }
  for (const Number number :
       {&Architecture::norm_epsilon, &Architecture::rope_base, &Architecture::rope_scaling}) {
    if (!(recorded.*number)) recorded.*number = described.*number;
  }
  for (const Size size : {&Architecture::mlp_width, &Architecture::experts_per_token}) {
    if (recorded.*size == 0) recorded.*size = described.*size;
  }
  if (described.max_positions > 0) recorded.max_positions = described.max_positions;
  if (!recorded.has_tanh_gelu) recorded.has_tanh_gelu = described.has_tanh_gelu;
  recorded.vocabulary = described.vocabulary;
  recorded.source = described.source;
  return recorded;
}

class Describer {
 public:
  explicit Describer(Checkpoint& checkpoint)
      : checkpoint_(checkpoint), scheme_(name_scheme_of(checkpoint.parameters)) {}

  Description describe(const Translation& translation) {
    const std::optional<Settings> own = config_beside();
    const std::optional<Architecture> recorded = recorded_architecture(own);
    config_ = find_json(translation.like, "config.json");
    const bool is_own_right =
        own && (recorded ? can_stand_for(*own, *recorded)
                         : !config_ || find_family(own->text("model_type")) != nullptr);
    if (is_own_right) {
      config_ = own;
    } else {
      std::erase_if(checkpoint_.side_files,
                    [](const auto& file) { return file.filename() == "config.json"; });
    }
    if (!recorded) return {described(), config_};
    require_translatable(*recorded,
                         args_of(checkpoint_).has("num_layers") ? ignore_setting_hint() : "");
    if (translation.makes_config) require_settled_rope_scaling(*recorded);
    return {config_ ? completed(*recorded, described(), checkpoint_.ignored_settings) : *recorded,
            config_, recorded->vocabulary};
  }

 private:
  Architecture described() const {
    if (!config_) {
      throw ambiguous("{}: nothing beside the weights describes the model, such as its heads",
                      checkpoint_.origin.path)
          .with_hint(message("pass {} with a folder that has the model's Hugging Face config.json, "
                             "or put that file beside the weights",
                             option::kLike));
    }
    Architecture model = architecture_in_config(*config_);
    require_translatable(model, "");
    return model;
  }

  std::optional<Architecture> recorded_architecture(const std::optional<Settings>& config) const {
    if (scheme_ == NameScheme::kMeta) {
      const std::optional<Settings> params = find_json(&checkpoint_, "params.json");
      return params ? std::optional(architecture_in_params(*params)) : std::nullopt;
    }
    if (scheme_ == NameScheme::kUnknown) return std::nullopt;
    if (scheme_ == NameScheme::kGlm || scheme_ == NameScheme::kPlug) {
      throw unsupported("{}: GLM and PLUG have no counterpart in transformers or Megatron",
                        checkpoint_.origin.path)
          .with_hint(message("`reshard merge` and {} keep their names", option::kTo("modelscope")));
    }
    if (const Settings args = args_of(checkpoint_); args.has("num_layers")) {
      Architecture model = architecture_in_args(args);
      model.refused_settings = untranslatable_settings(checkpoint_, model);
      return model;
    }
    return config ? architecture_in_modelscope_config(*config) : std::nullopt;
  }

  /// A fork may pass the factor on, so the files alone do not tell which one ran.
  void require_settled_rope_scaling(const Architecture& recorded) const {
    if (!recorded.ignored_rope_scaling ||
        (config_ && architecture_in_config(*config_).rope_scaling == recorded.rope_scaling))
      return;
    const double usual = recorded.rope_scaling.value_or(0);
    throw ambiguous(
        "{}: rope_scaling_factor is {}, but up to release 0.19 Megatron ignores that and runs with "
        "{}",
        recorded.source, *recorded.ignored_rope_scaling, usual)
        .with_hint(message("pass {} with a config.json whose factor is {}; if your training script "
                           "did use {}, set that in the output's config.json afterwards",
                           option::kLike, usual, *recorded.ignored_rope_scaling));
  }

  std::optional<Settings> config_beside() const {
    try {
      return find_json(&checkpoint_, "config.json");
    } catch (const Error& error) {
      if (!args_of(checkpoint_).has("num_layers")) throw;
      checkpoint_.notes.add("passed over " + error.message());
      return std::nullopt;
    }
  }

  /// A config.json that merely lies beside a run may be from before a change of settings.
  bool can_stand_for(const Settings& config, const Architecture& recorded) const {
    if (find_family(config.text("model_type")) == nullptr) return false;
    std::vector<std::string> lines;
    try {
      const Architecture described = architecture_in_config(config);
      lines = heeded(differences(recorded, described), checkpoint_.ignored_settings);
      std::ranges::copy(described.refused_settings, std::back_inserter(lines));
      if (recorded.vocabulary && recorded.vocabulary != described.vocabulary)
        lines.emplace_back("vocab_size");
    } catch (const Error& error) {
      lines = {error.message()};
    }
    if (!lines.empty())
      checkpoint_.notes.warn("passed over a config.json that does not fit: " + lines[0]);
    return lines.empty();
  }

  Checkpoint& checkpoint_;
  NameScheme scheme_;
  std::optional<Settings> config_;
};

}  // namespace

Description describe_model(Checkpoint& checkpoint, const Translation& translation) {
  return Describer(checkpoint).describe(translation);
}

}  // namespace reshard
