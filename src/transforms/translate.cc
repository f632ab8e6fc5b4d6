#include "transforms/translate.h"

#include "base/text.h"
#include "engine/read/replicas.h"
#include "models/blocks/blocks.h"
#include "models/families/config.h"
#include "models/megatron/args.h"
#include "models/megatron/settings.h"
#include "models/rules/builtin.h"
#include "models/transformers/live_model.h"
#include "state/parameters.h"

namespace reshard {
namespace {

std::optional<Settings> find_json(const Checkpoint* checkpoint, std::string_view name) {
  const auto path = checkpoint != nullptr ? checkpoint->side_file(name) : std::nullopt;
  return path ? std::optional(Settings::from_json(*path)) : std::nullopt;
}

/// Whether this is a table that follows from the settings. Some files hold those among the weights.
bool is_computed(const std::string& name) {
  const auto ends_in = std::bind_front(ends_in_component, name);
  return ends_in("inv_freq") || ends_in("rope.freqs") || ends_in("freqs_cis") ||
         ends_in("attn.bias") || ends_in("attn.masked_bias");
}

/// The constructor brings the parameters to the common names, and checks them against the model's
/// description. A `finish_` function then takes them on to the target's names.
class Translator {
 public:
  Translator(Checkpoint& checkpoint, const Translation& translation)
      : checkpoint_(checkpoint),
        parameters_(checkpoint.parameters),
        scheme_(name_scheme_of(parameters_)),
        makes_config_(translation.makes_config) {
    describe(translation.like);
    std::vector<std::string> computed = mapped(parameters_, &Parameter::name);
    std::erase_if(computed, std::not_fn(is_computed));
    std::erase_if(parameters_, [](const Parameter& one) { return is_computed(one.name); });
    checkpoint.notes.list("left out tables that the model computes", computed);
    to_common_names();
    trim_vocabulary(translation.vocabulary);
    check_shapes(parameters_, model_);
  }

  void finish_for_transformers() {
    if (config_) require_features_of(*config_, model_);
    const ModelFamily& family = config_ ? family_in_config(*config_) : family_for(model_);
    if (makes_config_) settle_config();
    if (find_parameter(parameters_, kHeadName) == nullptr) {
      parameters_.push_back(
          {.name = kHeadName, .weight = find_parameter(parameters_, kEmbeddingName)->weight});
    }
    family.naming.from_common(parameters_);
    finish(formatted("transformers' {}", family.model_type));
  }

  void finish_for_megatron() {
    // Megatron needs the scaling factor. If that is unknown, this throws an error that says so.
    if (model_.has(Feature::kRotaryPositions) && !model_.rope_scaling) config_for(model_);
    if (model_.is_tied) drop_tied_head();
    megatron_naming(model_).from_common(parameters_);
    sort_as_registered(parameters_);
    checkpoint_.set_extra("args", args_for(model_));
    if (const double factor = model_.rope_scaling.value_or(1);
        factor != 1 && factor != kDefaultRopeScaling) {
      checkpoint_.notes.warn(
          formatted("the job needs --rope-scaling-factor {}, which Megatron's own script ignores "
                    "up to release 0.19",
                    factor));
    }
    finish("Megatron's GPT model");
  }

 private:
  /// Makes a config.json, or corrects the one that there is where the run did something else.
  void settle_config() {
    if (!config_) {
      checkpoint_.config = config_for(model_);
      if (model_.max_positions > 0) return;
      checkpoint_.notes.warn(
          message("{} does not record the context length: set max_position_embeddings in "
                  "config.json, or pass {}",
                  model_.source, option::kLike));
      return;
    }
    const auto arena = std::make_shared<Arena>();
    const Value given = arena->retain(config_->document());
    Value config = given;
    if (model_.vocabulary != model_.vocabulary_rows)
      config = arena->with(config, "vocab_size", arena->integer(model_.vocabulary_rows));
    if (model_.has_tanh_gelu != architecture_in_config(*config_).has_tanh_gelu) {
      const char* activation = model_.has_tanh_gelu == true ? "gelu_new" : "gelu";
      config = arena->with(config, "activation_function", arena->string(activation));
      checkpoint_.notes.add(
          formatted("set activation_function to {}, which the run used", activation));
    }
    if (config.identity() != given.identity()) checkpoint_.config = {arena, config};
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

  /// Sets `model_` from the run's own settings, from a config.json, or from both if they agree.
  void describe(const Checkpoint* like) {
    const std::optional<Settings> own = config_beside();
    const std::optional<Architecture> recorded = recorded_architecture(own);
    if (recorded) recorded_vocabulary_ = recorded->vocabulary;
    config_ = find_json(like, "config.json");
    const bool is_own_right =
        own && (recorded ? can_stand_for(*own, *recorded)
                         : !config_ || find_family(own->text("model_type")) != nullptr);
    if (is_own_right) {
      config_ = own;
    } else {
      std::erase_if(checkpoint_.side_files,
                    [](const auto& file) { return file.filename() == "config.json"; });
    }
    if (recorded)
      require_translatable(*recorded,
                           args_of(checkpoint_).has("num_layers") ? ignore_setting_hint() : "");
    if (recorded && makes_config_) require_settled_rope_scaling(*recorded);
    if (config_) {
      model_ = architecture_in_config(*config_);
      if (recorded) reconcile_with(*recorded);
    } else if (recorded) {
      model_ = *recorded;
    } else {
      throw ambiguous("{}: nothing beside the weights describes the model, such as its heads",
                      checkpoint_.origin.path)
          .with_hint(message("pass {} with a folder that has the model's Hugging Face config.json",
                             option::kLike));
    }
    if (config_) require_translatable(model_, "");
  }

  static void require_translatable(const Architecture& model, const Message& hint) {
    if (model.refused_settings.empty()) return require_possible_family(model);
    throw unsupported("{}: these settings change what the weights mean, and cannot be translated:",
                      model.source)
        .with_details(model.refused_settings)
        .with_hint(hint);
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
      lines = differences(recorded, described);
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

  void reconcile_with(const Architecture& recorded) {
    if (std::vector<std::string> lines = differences(recorded, model_); !lines.empty()) {
      throw usage_error("{}: it describes another model:", model_.source).with_details(lines);
    }
    if (recorded.has_tanh_gelu) model_.has_tanh_gelu = recorded.has_tanh_gelu;
    model_.is_tied = recorded.is_tied;
  }

  void to_common_names() {
    if (scheme_ == NameScheme::kMeta) {
      from_meta(parameters_, model_);
    } else if (scheme_ != NameScheme::kUnknown) {
      modernize_qkv(parameters_, qkv_version(checkpoint_, parameters_), model_.heads);
      spell_as_local(parameters_);
      megatron_naming(model_).to_common(parameters_);
    } else {
      // The families know the names in files, where each expert has tensors of its own.
      if (const auto live = transformers::live_model_of(checkpoint_, config_.value()))
        to_files(live->model, parameters_, {});
      family_in_config(config_.value()).naming.to_common(parameters_);
    }
  }

  /// Only Megatron pads, so any other model's rows are all tokens.
  std::optional<int64_t> count_tokens(int64_t rows) const {
    if (scheme_ == NameScheme::kMeta || scheme_ == NameScheme::kUnknown) return rows;
    if (model_.vocabulary < recorded_vocabulary_) {
      throw usage_error("{}: its vocab_size would cut off some of the checkpoint's {} tokens",
                        model_.source, recorded_vocabulary_.value_or(0))
          .with_hint(message("pass {} with the number to keep", option::kVocabSize));
    }
    const std::string_view tokenizer = args_of(checkpoint_).text("tokenizer_type");
    const bool is_certain =
        recorded_vocabulary_ && (config_ || tokenizer.empty() || tokenizer.starts_with("Null") ||
                                 tokenizer.starts_with("TikToken"));
    if (!model_.vocabulary) {
      checkpoint_.notes.warn(
          message("the size of the vocabulary is not recorded, so all {} rows stay, padding "
                  "included; pass {} or {} to cut them",
                  rows, option::kVocabSize, option::kLike));
    } else if (!is_certain && model_.vocabulary < rows) {
      require_only_padding(rows - *model_.vocabulary);
      checkpoint_.notes.warn(
          message("only the run's tokenizer knew the size of the vocabulary; took {} from {}, so "
                  "pass {} if it had more tokens",
                  *model_.vocabulary, model_.source, option::kVocabSize));
    }
    return model_.vocabulary;
  }

  /// Megatron pads by less than one multiple for each rank, so any more rows must be tokens.
  void require_only_padding(int64_t cut_rows) const {
    const Settings args = args_of(checkpoint_);
    const std::optional<int64_t> multiple = args.count("make_vocab_size_divisible_by");
    if (!multiple ||
        cut_rows < *multiple * args.count("tensor_model_parallel_size")
                                   .value_or(args.count("model_parallel_size").value_or(1)))
      return;
    throw ambiguous("{}: its vocab_size would cut {} off '{}', which is more than Megatron pads",
                    model_.source, counted(cut_rows, "row"), kEmbeddingName)
        .with_hint(message("pass {} with the number of tokens", option::kVocabSize));
  }

  void trim_vocabulary(std::optional<int64_t> given) {
    const Parameter* embedding = find_parameter(parameters_, kEmbeddingName);
    if (embedding == nullptr || shape_of(*embedding).empty()) return;
    const int64_t rows = shape_of(*embedding)[0];
    const int64_t size = given ? *given : count_tokens(rows).value_or(rows);
    if (size > rows) {
      throw usage_error("{}: the vocabulary is to have {} tokens, but '{}' has only {} rows",
                        model_.source, size, kEmbeddingName, rows);
    }
    if (size == rows) return;
    checkpoint_.notes.add(
        formatted("cut the vocabulary from {} rows to its {} tokens", rows, size));
    for (Parameter& parameter : parameters_) {
      if (is_one_of(parameter.name, {kEmbeddingName, kHeadName}) && !shape_of(parameter).empty() &&
          shape_of(parameter)[0] == rows)
        parameter = with_rows(parameter, size);
    }
  }

  void drop_tied_head() {
    const auto head = std::ranges::find(parameters_, kHeadName, &Parameter::name);
    if (head == parameters_.end()) return;
    const auto& embedding = find_parameter(parameters_, kEmbeddingName)->weight;
    model_.is_tied = head->weight && embedding && are_identical(*head->weight, *embedding);
    if (model_.is_tied) {
      parameters_.erase(head);
    } else {
      checkpoint_.notes.warn(model_.source +
                             " ties the head to the embedding, but they differ: kept both, untied");
    }
  }

  void finish(std::string_view target) {
    follow_new_names(checkpoint_);
    checkpoint_.origin.was_joined_by_rules = false;
    checkpoint_.notes.add(formatted("translated the names into those of {}", target));
  }

  Checkpoint& checkpoint_;
  std::vector<Parameter>& parameters_;
  NameScheme scheme_;
  bool makes_config_;
  /// transformers' own description of the model, if there is one.
  std::optional<Settings> config_;
  Architecture model_;
  std::optional<int64_t> recorded_vocabulary_;
};

}  // namespace

bool has_foreign_names(const Checkpoint& checkpoint) {
  const NameScheme family = name_scheme_of(checkpoint.parameters);
  // A model with code of its own may be published under any names.
  return family != NameScheme::kUnknown &&
         (checkpoint.origin.format.framework != Framework::kTransformers ||
          !checkpoint.side_file("config.json"));
}

void translate_for_transformers(Checkpoint& checkpoint, const Translation& translation) {
  Translator(checkpoint, translation).finish_for_transformers();
}

void translate_for_megatron(Checkpoint& checkpoint, const Translation& translation) {
  Translator(checkpoint, translation).finish_for_megatron();
}

}  // namespace reshard
