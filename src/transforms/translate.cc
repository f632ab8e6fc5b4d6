#include "transforms/translate.h"

#include "base/text.h"
#include "engine/read/gather.h"
#include "engine/read/replicas.h"
#include "models/blocks/norms.h"
#include "models/families/choice.h"
#include "models/families/meta_names.h"
#include "models/families/towers.h"
#include "models/megatron/args.h"
#include "models/megatron/model_args.h"
#include "models/megatron/order.h"
#include "models/megatron/translation.h"
#include "models/rules/builtin.h"
#include "models/transformers/live_model.h"
#include "state/names.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"
#include "transforms/description.h"

namespace reshard {
namespace {

constexpr std::string_view kExpertBiasName = ".mlp.gate.e_score_correction_bias";

/// Whether this is a table that follows from the settings, or a count that each step starts anew.
/// Some files hold those among the weights.
bool is_computed(const std::string& name) {
  return std::ranges::any_of(std::array{"inv_freq", "rope.freqs", "freqs_cis", "attn.bias",
                                        "attn.masked_bias", "tokens_per_expert"},
                             [&](std::string_view end) { return ends_in_component(name, end); });
}

/// Moves the parameters of which `is_wanted` is true out of the list.
std::vector<Parameter> take_if(std::vector<Parameter>& parameters,
                               const std::function<bool(const Parameter&)>& is_wanted) {
  std::vector<Parameter> taken;
  for (Parameter& one : std::exchange(parameters, {}))
    (is_wanted(one) ? taken : parameters).push_back(std::move(one));
  return taken;
}

/// The constructor brings the parameters to the common names, and checks them against the model's
/// description. A `finish_` function then takes them on to the target's names.
class Translator {
 public:
  Translator(Checkpoint& checkpoint, const Translation& translation)
      : checkpoint_(checkpoint),
        parameters_(checkpoint.parameters),
        translation_(translation),
        scheme_(name_scheme_of(parameters_)),
        description_(describe_model(checkpoint, translation)),
        model_(description_.model),
        config_(description_.config),
        family_(config_ ? &family_in_config(*config_) : nullptr) {
    const auto computed =
        take_if(parameters_, [](const Parameter& one) { return is_computed(one.name); });
    checkpoint.notes.list("left out tables that the model computes",
                          mapped(computed, &Parameter::name));
    if (is_of_megatron()) {
      read_megatron();
    } else if (scheme_ == NameScheme::kMeta) {
      read_meta();
    } else {
      read_transformers();
    }
    cut_padding(checkpoint, description_, is_of_megatron(), translation.vocabulary);
    check_shapes(parameters_, model_);
    if (config_) require_fit(block_discrepancies(*config_, model_), "it describes another model");
  }

  void finish_for_transformers() {
    if (config_) require_fit(discrepancies_with(*config_, model_), "it describes another model");
    const ModelFamily& family =
        config_ ? *family_ : family_for(model_, checkpoint_.ignored_settings);
    if (translation_.makes_config) settle_config(family);
    recentre(family.required.has(Feature::kZeroCentredNorms) ? Centring::kAllButDeltaNet
                                                             : Centring::kNone);
    restore_head();
    family.naming.from_common(parameters_, model_);
    if (family.tower != Tower::kNone && tower_.empty()) take_tower_of_base();
    append(parameters_, std::move(tower_));
    finish(formatted("transformers' {}", family.model_type));
  }

  void finish_for_megatron() {
    // Megatron needs the scaling factor. If that is unknown, this throws an error that says so.
    if (model_.has(Feature::kRotaryPositions) && !model_.rope_scaling)
      require_recorded_settings(model_);
    if (model_.is_tied) drop_tied_head();
    if (translation_.like != nullptr) follow_job(args_of(*translation_.like));
    const Document args = args_for(model_);
    const Architecture built = architecture_in_args({args, "Megatron"});
    Discrepancies lost = differences(model_, built);
    for (const std::string& line : built.refused_settings)
      lost.push_back({std::string_view(line).substr(0, line.find(' ')), line});
    require_fit(lost, "Megatron has no form for all of it");
    recentre(model_.has(Feature::kZeroCentredNorms) ? Centring::kAll : Centring::kNone);
    megatron_from_common(parameters_, model_, /*has_tower=*/!tower_.empty());
    sort_as_registered(parameters_);
    if (!tower_.empty()) tower_to_megatron(family_->tower, config_.value(), tower_);
    parameters_.insert(parameters_.begin(), tower_.begin(), tower_.end());
    checkpoint_.set_extra("args", args);
    checkpoint_.templates[kMadeArgsTemplate] = {};
    warn_of_needs_of_job();
    finish("Megatron's GPT model");
  }

  void finish_for_titan() {
    std::vector<std::string> lacking = blocks_that_titan_lacks(model_);
    if (!tower_.empty()) lacking.emplace_back("a vision tower");
    if (model_.has(Feature::kValueHead)) lacking.emplace_back("a value head");
    if (!lacking.empty()) {
      throw unsupported("{}: torchtitan's Llama 3, Qwen3, DeepSeek-V3 and GPT-OSS lack these:",
                        model_.source)
          .with_details(lacking);
    }
    settle_config(config_ ? *family_ : family_for(model_, checkpoint_.ignored_settings));
    const Checkpoint* job = translation_.like;
    if (job != nullptr && name_scheme_of(job->parameters) != NameScheme::kMeta) job = nullptr;
    recentre(Centring::kNone);
    restore_head();
    // The newest release has a bias in each router of DeepSeek, and in no other.
    const bool needs_bias = job != nullptr ? has_name_with(job->parameters, ".expert_bias")
                                           : model_.has(Feature::kLatentAttention);
    if (needs_bias && !model_.has(Feature::kExpertBias)) add_blank_expert_biases();
    meta_naming(job != nullptr ? meta_dialect_of(job->parameters) : MetaDialect::kTitan04, model_)
        .from_common(parameters_, model_);
    finish("torchtitan");
  }

 private:
  bool is_of_megatron() const {
    return scheme_ != NameScheme::kMeta && scheme_ != NameScheme::kUnknown;
  }
  bool has_tower() const { return family_ != nullptr && family_->tower != Tower::kNone; }

  void read_megatron() {
    if (model_.has(Feature::kZeroCentredNorms)) centring_ = Centring::kAll;
    if (!config_ && std::ranges::any_of(parameters_, is_of_tower, &Parameter::name)) {
      throw ambiguous("{}: nothing beside the weights describes its vision tower",
                      checkpoint_.origin.path)
          .with_hint(message("pass {} with the model's Hugging Face folder", option::kLike));
    }
    if (has_tower()) tower_ = take_tower(parameters_);
    if (!tower_.empty()) tower_to_transformers(family_->tower, config_.value(), tower_);
    modernize_qkv(parameters_, qkv_version(checkpoint_, parameters_), model_.heads);
    model_.features.set(Feature::kValueHead, has_value_head());
    megatron_to_common(parameters_, model_);
  }

  /// A critic has a head of one row. Any other head that is no vocabulary shows that by its bias.
  bool has_value_head() const {
    const auto rows_of = [&](bool (*is_wanted)(std::string_view)) -> int64_t {
      const auto found = std::ranges::find_if(parameters_, is_wanted, &Parameter::name);
      return found != parameters_.end() && !shape_of(*found).empty() ? shape_of(*found)[0] : 0;
    };
    const int64_t rows = rows_of(is_output_layer);
    const bool is_classifier =
        has_name_with(parameters_, "output_layer.bias") ||
        (config_ && transformers::stated_class(*config_).ends_with("Classification"));
    return rows > 0 && rows != rows_of(is_word_embedding) && (rows == 1 || is_classifier);
  }

  void read_meta() {
    meta_naming(meta_dialect_of(parameters_), model_).to_common(parameters_, model_);
    if (family_ == nullptr || family_->required.has(Feature::kExpertBias)) return;
    // torchtitan may keep a bias for any router. One that is still zero has no effect.
    const auto blank = take_if(parameters_, [](const Parameter& one) {
      return one.name.ends_with(kExpertBiasName) &&
             std::ranges::count(read_numbers(one.weight.value()), 0) == one.weight->numel();
    });
    if (!blank.empty()) checkpoint_.notes.add("left out the experts' biases, which are all zero");
  }

  void read_transformers() {
    if (model_.has(Feature::kZeroCentredNorms)) centring_ = Centring::kAllButDeltaNet;
    // The families know the names in files, where each expert has tensors of its own.
    if (const auto live = transformers::live_model_of(checkpoint_, config_.value()))
      to_files(live->model, parameters_, {});
    if (has_tower()) tower_ = take_tower(parameters_);
    family_->naming.to_common(parameters_, model_);
    drop_copies_of_mtp();
  }

  /// Some files repeat the embedding and the head in each layer of multi-token prediction.
  void drop_copies_of_mtp() {
    for (const auto& [copy_name, name] : {std::pair("embed_tokens.weight", kEmbeddingName),
                                          {"shared_head.head.weight", kHeadName}}) {
      if (find_parameter(parameters_, name) == nullptr) continue;
      const std::vector<Parameter> copies = take_if(parameters_, [&](const Parameter& one) {
        return in_stack(kMtpStack, one.name).value_or(InStack()).rest == copy_name;
      });
      Tensor& kept = std::ranges::find(parameters_, name, &Parameter::name)->weight.value();
      for (const Parameter& copy : copies) {
        if (!are_identical(kept, copy.weight.value())) {
          throw unsupported(
              "{}: the {} of multi-token prediction differs from '{}', and the target has only one",
              checkpoint_.origin.path, copy_name, name)
              .with_hint(message("to use the latter for both, pass {}",
                                 option::kExclude(formatted("model.layers.*.{}", copy_name))));
        }
      }
      if (!copies.empty())
        checkpoint_.notes.add(
            formatted("left out the copy of '{}' in multi-token prediction", name));
    }
  }

  void require_fit(const Discrepancies& found, std::string_view problem) {
    const std::vector<std::string> lines = heeded(found, checkpoint_.ignored_settings);
    if (!lines.empty())
      throw usage_error("{}: {}:", model_.source, problem)
          .with_details(lines)
          .with_hint(hint_for(found, model_));
    for (const Discrepancy& ignored : found)
      checkpoint_.notes.warn("as asked, ignored " + ignored.line);
  }

  /// Makes a config.json, or corrects the one that there is where the run did something else.
  void settle_config(const ModelFamily& family) {
    if (model_.has(Feature::kLatentAttention) && model_.latent_norm_epsilon != 1e-6) {
      checkpoint_.notes.add(
          formatted("the norms within latent attention had an epsilon of {}, and in "
                    "transformers they always have 1e-06",
                    model_.latent_norm_epsilon.value_or(0)));
    }
    if (config_) {
      if (auto corrected = corrected_config(*config_, model_, checkpoint_.notes))
        checkpoint_.config = std::move(corrected);
      return;
    }
    require_recorded_settings(model_);
    checkpoint_.config = config_for(family, model_);
    if (model_.max_positions > 0) return;
    checkpoint_.notes.warn(
        message("{} does not record the context length: set max_position_embeddings in "
                "config.json, or pass {}",
                model_.source, option::kLike));
  }

  /// Says what Megatron's own script would get wrong about the model.
  void warn_of_needs_of_job() {
    if (const double factor = model_.rope_scaling.value_or(1);
        factor != 1 && factor != kDefaultRopeScaling) {
      checkpoint_.notes.warn(
          formatted("the job needs --rope-scaling-factor {}, which Megatron's own script ignores "
                    "up to release 0.19",
                    factor));
    }
    if (model_.has(Feature::kLatentAttention) && !model_.has(Feature::kQueryRank)) {
      checkpoint_.notes.warn(
          "in release 0.21, Megatron's own layers put a norm before uncompressed queries, which "
          "this "
          "model lacks; the job needs Megatron-Bridge's layers for DeepSeek, or the like");
    }
    std::vector<std::string> blocks;
    for (const Feature feature :
         {Feature::kPostNorms, Feature::kWideQkNorm, Feature::kScaledEmbedding}) {
      if (model_.has(feature)) blocks.emplace_back(info_of(feature).description);
    }
    if (!tower_.empty()) blocks.emplace_back("a vision tower");
    if (blocks.empty()) return;
    checkpoint_.notes.warn(formatted(
        "Megatron's own layers lack {}, so the job needs Megatron-Bridge's class for this "
        "model, or the like; with its own, Megatron may load another model without a word",
        join(blocks, " and ")));
  }

  /// A job may keep its norms zero-centred, or its layers split, whatever the model's makers did.
  void follow_job(const Settings& args) {
    if (!args.has("num_layers")) return;
    const Architecture job = architecture_in_args(args);
    for (const Feature feature : {Feature::kZeroCentredNorms, Feature::kSplitLayers})
      model_.features.set(feature, job.has(feature));
  }

  void recentre(Centring centring) {
    const std::map<std::string, float> moved = recentre_norms(parameters_, centring_, centring);
    for (const Parameter& one : parameters_) {
      if (moved.contains(one.name)) addends_[one.weight.value().identity()] = moved.at(one.name);
    }
    checkpoint_.notes.list("wrote in float32 the norms that one side stores less by 1",
                           mapped(moved, [](const auto& entry) { return entry.first; }));
  }

  void restore_head() {
    if (model_.has(Feature::kValueHead) || find_parameter(parameters_, kHeadName) != nullptr)
      return;
    parameters_.push_back(
        {.name = kHeadName, .weight = find_parameter(parameters_, kEmbeddingName)->weight});
  }

  void take_tower_of_base() {
    std::vector<Parameter> of_base;
    if (translation_.like != nullptr && !has_foreign_names(*translation_.like))
      of_base = translation_.like->parameters;
    for (const Parameter& one : take_tower(of_base))
      tower_.push_back({.name = one.name, .weight = one.weight});
    if (!translation_.makes_config) {
      tower_.clear();
    } else if (tower_.empty()) {
      throw not_found("{}: it has no vision tower, which {} needs", checkpoint_.origin.path,
                      model_.source)
          .with_hint(
              message("pass {} with the base model, whose tower is then taken", option::kLike));
    } else {
      checkpoint_.notes.add("the run has no vision tower, so took that of the base");
    }
  }

  void add_blank_expert_biases() {
    for (const Parameter& router : std::vector(parameters_)) {
      if (!router.name.ends_with(".mlp.gate.weight")) continue;
      parameters_.push_back({.name = replaced(router.name, ".mlp.gate.weight", kExpertBiasName),
                             .weight = Tensor::zeros(DType::kFloat32, {model_.experts})});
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
    for (const Parameter& one : parameters_) {
      if (const auto addend = addends_.find(one.weight.value().identity());
          addend != addends_.end())
        checkpoint_.recentred_norms[one.name] = addend->second;
    }
    follow_new_names(checkpoint_);
    checkpoint_.origin.was_joined_by_rules = false;
    checkpoint_.notes.add(formatted("translated the names into those of {}", target));
  }

  Checkpoint& checkpoint_;
  std::vector<Parameter>& parameters_;
  const Translation& translation_;
  NameScheme scheme_;
  Description description_;
  Architecture& model_;
  const std::optional<Settings>& config_;
  /// The family of `config_`, or null.
  const ModelFamily* family_;
  /// The parameters of a vision tower, under transformers' names.
  std::vector<Parameter> tower_;
  Centring centring_ = Centring::kNone;
  /// What has been added to norms, by the identities of their weights.
  std::map<const void*, float> addends_;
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

void translate_for_titan(Checkpoint& checkpoint, const Translation& translation) {
  Translator(checkpoint, translation).finish_for_titan();
}

}  // namespace reshard
