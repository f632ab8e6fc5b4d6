#include <algorithm>

#include "base/text.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/driver.h"
#include "formats/megatron/optimizer.h"
#include "formats/megatron/write/job.h"
#include "formats/megatron/write/write.h"
#include "models/megatron/flags.h"
#include "models/megatron/model_args.h"
#include "models/megatron/names.h"
#include "models/megatron/order.h"
#include "models/megatron/settings.h"
#include "models/rules/builtin.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr int64_t kDefaultVocabularyMultiple = 128;

Spelling spelling_for(LayerNames names) {
  if (names == LayerNames::kTransformerEngine) return Spelling::kTransformerEngine;
  return names == LayerNames::kGroupedExperts ? Spelling::kGroupedExperts : Spelling::kLocal;
}

/// The layers that --names or a save of the new job asks for.
std::optional<Spelling> asked_spelling(const WriteOptions& options) {
  std::optional<Spelling> of_job;
  if (const Checkpoint* job = job_in(options)) {
    if (job->origin.format == kMegatronFormat) {
      of_job = spelling_of(job->parameters);
    } else if (const Settings args = args_of(*job); describes_model(args)) {
      of_job = spelling_in(args);
    }
    if (of_job == Spelling::kLegacy) of_job.reset();
  }
  if (!options.names) return of_job;
  const Spelling named = spelling_for(*options.names);
  if (of_job && (of_job == Spelling::kLocal) != (named == Spelling::kLocal)) {
    throw usage_error("{} is for other layers than the job that {} names has", option::kNames,
                      option::kLike)
        .with_hint(message("leave {} out", option::kNames));
  }
  return named;
}

class Preparation {
 public:
  Preparation(Checkpoint source, const WriteOptions& options, bool is_dist, Notes& notes)
      : model_(std::move(source)),
        options_(options),
        is_dist_(is_dist),
        notes_(notes),
        args_(args_of(model_)),
        editor_(args_.document()) {}

  MegatronTarget run() && {
    const double version = checkpoint_version_of(model_);
    grid_ = target_grid(model_, options_.parallel);
    if (!is_dist_ && !grid_.has_folder_for_each_rank()) {
      throw usage_error("{} must divide {}, or two ranks would need the same folder",
                        option::kEtp(grid_.etp), option::kTp(grid_.tp))
          .with_hint(message("pass another {}, or {}", option::kEtp, option::kTo("megatron-dist")));
    }
    respell();
    pad_vocabulary();
    require_fit(model_, grid_, /*is_cut=*/!is_dist_, notes_);
    require_known_weight_layout(model_, grid_.tp, grid_.etp);
    if (model_.optimizer) {
      require_resumable_optimizer();
      regroup();
    }
    if (model_.optimizer && args_.is_set("use_precision_aware_optimizer") && args_.is_set("bf16")) {
      notes_.add(
          "the master weights are whole, and Transformer Engine loads remainders from neither "
          "format: resume without --use-precision-aware-optimizer");
    }
    if (describes_model(args_)) update_args();
    if (model_.templates.contains(kMadeArgsTemplate)) note_flags();
    const bool has_saved_layout =
        has_saved_order_ && checkpoint_version_of(model_) == version && has_saved_shares();
    return {std::move(model_), grid_, spelling_, has_saved_layout};
  }

 private:
  void respell() {
    const std::optional<Spelling> asked = asked_spelling(options_);
    std::vector<Parameter>& parameters = model_.parameters;
    const FormatInfo& format = model_.origin.format;
    const Spelling stored = spelling_of(parameters);
    const Spelling own = format == kMegatronDistFormat ? spelling_in(args_) : stored;
    const bool shows_spelling = format == kMegatronFormat || (format == kMegatronDistFormat &&
                                                              (is_dist_ || describes_model(args_)));
    if (!asked && (!shows_spelling || (own == Spelling::kLegacy && is_dist_))) {
      throw ambiguous(
          "{}: nothing tells which layers the Megatron job uses, and Megatron silently skips names "
          "that it does not know",
          model_.origin.path)
          .with_hint(message("pass {} for --transformer-impl local, {} for transformer_engine, or "
                             "{} for that with --moe-grouped-gemm",
                             option::kNames("local"), option::kNames("te"),
                             option::kNames("te-grouped")));
    }
    spelling_ = asked.value_or(own);
    has_saved_order_ = format == kMegatronFormat && spelling_ == stored && !is_dist_;
    if (has_saved_order_ && spelling_ == Spelling::kLegacy) return;

    const double version = stored == Spelling::kLegacy ? qkv_version(model_, parameters) : 3;
    if (version < 2)
      modernize_qkv(parameters, version, args_.required_count("num_attention_heads"));
    set_version();
    const bool has_stored_names = format == kMegatronDistFormat && is_dist_ &&
                                  (!asked || (describes_model(args_) && spelling_ == own));
    if (const Checkpoint* job = job_in(options_);
        !has_saved_order_ && job != nullptr &&
        (job->origin.format == kMegatronFormat) != is_dist_ && !options_.names &&
        take_names_of(*job, model_)) {
      has_order_of_job_ = true;
      return;
    }
    if (has_saved_order_ || has_stored_names) return;

    if (own == Spelling::kLocal && format.framework == Framework::kMegatron) refuse_tower();
    spell_as_local(parameters);
    if (!is_dist_) spell_as(spelling_, parameters);
    sort_as_registered(parameters);
    if (is_dist_) spell_as_stored(spelling_, parameters);
    follow_new_names(model_);
    if (!asked) note_kept_names();
  }

  void note_kept_names() {
    notes_.add(
        message("the names stay those of {}; {} picks others, and Megatron skips any that it "
                "does not know",
                spelling_ == Spelling::kLocal ? "--transformer-impl local" : "Transformer Engine",
                option::kNames));
  }

  bool has_saved_shares() const {
    const Degrees& from = model_.origin.degrees;
    const auto elements = model_.templates.find(kElementsTemplate);
    return from.tp == grid_.tp && from.ep == grid_.ep && from.etp == grid_.etp &&
           from.pp == grid_.pp && model_.origin.stage_layers == grid_.stage_layers &&
           elements != model_.templates.end() &&
           elements->second.root.integer() == count_elements(model_.parameters);
  }

  /// Sets checkpoint_version, which decides the form of the optimizer's keys. It is that of a save
  /// of the new job or of the source, but at least 3, at which every release loads weights.
  void set_version() {
    const Checkpoint* job = job_in(options_);
    const double own = checkpoint_version_of(model_);
    const double version = std::max(3.0, job != nullptr ? checkpoint_version_of(*job) : own);
    const auto arena = std::make_shared<Arena>();
    model_.set_extra("checkpoint_version", {arena, arena->real(version)});
    if (job == nullptr || !describes_model(args_)) return;
    if (version != own) move_args_to_release(version);
    // Megatron compares this setting when it loads, and only args that Megatron saved have it.
    constexpr std::string_view kPositions = "add_position_embedding";
    if (const Settings of_job = args_of(*job); !args_.has(kPositions) && of_job.has(kPositions))
      editor_.set_flag(kPositions, of_job.is_set(kPositions));
  }

  void move_args_to_release(double version) {
    // Another release may lack the classes that these args refer to.
    editor_ = ArgsEditor(portable_args(args_));
    if (!args_.is_set("use_rope_scaling")) return;
    const Architecture model = architecture_in_args(args_);
    // The new version alone would imply that the model got a factor which its release ignored.
    editor_.set_flag(kRopeFactorRanKey, !model.ignored_rope_scaling);
    const bool passes_factor = version >= kTextKeysVersion;
    if (passes_factor ? model.ignored_rope_scaling.has_value()
                      : model.rope_scaling != kDefaultRopeScaling) {
      notes_.warn(formatted(
          "the model ran with a RoPE scaling factor of {}; see that the new job does too, since "
          "Megatron's own script obeys --rope-scaling-factor only from release 0.20 on",
          model.rope_scaling.value_or(1)));
    }
  }

  /// A tower of local layers has spellings of its own. Megatron skips a name that it does not know,
  /// and leaves that weight random.
  void refuse_tower() const {
    const auto unknown = std::ranges::find_if(model_.parameters, [](const Parameter& one) {
      return is_of_tower(one.name) && contains(one.name, ".layers.");
    });
    if (unknown == model_.parameters.end()) return;
    throw unsupported(
        "{}: it is not known what the job would call '{}' in another format or with other layers",
        model_.origin.path, unknown->name)
        .with_hint(message("a Megatron run can keep its format and its names: leave out {} and {}",
                           option::kTo, option::kNames));
  }

  void pad_vocabulary() {
    const std::optional<int64_t> size =
        options_.vocabulary ? options_.vocabulary : vocabulary_in(args_);
    const std::optional<int64_t> recorded = args_.count("make_vocab_size_divisible_by");
    const int64_t multiple = options_.vocabulary_multiple.value_or(
        recorded.value_or(describes_model(args_) ? kDefaultVocabularyMultiple : 1));
    const std::vector<Rule> rules = rules_for(model_, model_.parameters);
    for (Parameter& parameter : model_.parameters) {
      const Rule* rule = find_rule(rules, parameter.name);
      if (rule == nullptr || !rule->is_vocabulary || shape_of(parameter).empty()) continue;
      const int64_t rows = shape_of(parameter)[0];
      if (size > rows) {
        throw usage_error("the vocabulary is to have {} tokens, but '{}' has only {} rows",
                          size.value_or(0), parameter.name, rows);
      }
      const int64_t padded = round_up(size.value_or(rows), multiple * grid_.tp);
      parameter = with_rows(parameter, padded);
      if (!is_word_embedding(parameter.name)) continue;
      editor_.set_count("padded_vocab_size", padded);
      if (padded != rows) {
        notes_.add(formatted("{} the embedding from {} to {} rows, a multiple of {} × TP",
                             padded > rows ? "padded" : "cut the padding of", rows, padded,
                             multiple));
      }
      if (!size && !is_dist_ && model_.origin.degrees.tp != grid_.tp) {
        notes_.warn(
            message("the size of the vocabulary is not recorded, so all {} rows stay, and Megatron "
                    "may expect fewer; pass {}",
                    rows, option::kVocabSize));
      }
    }
    if (options_.vocabulary) editor_.set_count("vocab_size", options_.vocabulary);
    editor_.set_count("make_vocab_size_divisible_by", multiple);
  }

  void require_resumable_optimizer() const {
    const auto refusal = [&](std::string_view reason, const Message& way = "") {
      return unsupported("{}: the optimizer's state cannot be carried, since {}",
                         model_.origin.path, reason)
          .with_hint(message("pass {}{}", way, option::kOptimizer(false)));
    };
    const Splitter splitter(model_);
    const std::optional<DType> dtype = main_dtype(model_.weights());
    if (!describes_model(args_)) throw refusal("there are no args to say which it is");
    if (dtype && args_.has("params_dtype") &&
        args_.get("params_dtype").type_name() != name_of(*dtype))
      throw refusal("the weights are cast");
    if (!is_dist_ && !quantizing_setting(args_).empty())
      throw refusal(formatted("{} changes its buffers", quantizing_setting(args_)),
                    message("{}, or ", option::kTo("megatron-dist")));
    for (const Parameter& parameter : model_.parameters) {
      if (parameter.master &&
          std::ranges::any_of(parameter.slots, is_narrow_float, &NamedTensor::tensor) &&
          !args_.is_set("use_precision_aware_optimizer")) {
        throw refusal("it is cast");
      }
      const bool is_placed =
          spelling_ == Spelling::kLocal && !contains(parameter.name, ".layer_norm_") &&
          splitter.rule_for(parameter) != nullptr && has_known_position(parameter.name);
      if (!is_dist_ && !has_saved_order_ && !has_order_of_job_ && !is_placed) {
        throw refusal(
            formatted("the torch format goes by position, and that of '{}' is not certain",
                      parameter.name),
            message("{}, or ", option::kTo("megatron-dist")));
      }
    }
  }

  void regroup() {
    const Degrees& from = model_.origin.degrees;
    const auto are_apart = [](int64_t ep, int64_t etp, int64_t tp) { return ep > 1 || etp != tp; };
    const bool is_apart = are_apart(grid_.ep, grid_.etp, grid_.tp);
    // Some releases decide otherwise, so groups stay as they are while the reason for them does.
    if (count_experts(model_.parameters) > 0 &&
        is_apart != are_apart(from.ep.value_or(1), from.etp.value_or(1), from.tp.value_or(1)))
      regroup_experts(model_, is_apart);
  }

  void update_args() {
    record_in_args(grid_, model_, editor_);
    if (args_.is_set("mtp_num_layers") &&
        std::ranges::none_of(model_.parameters, is_of_mtp, &Parameter::name))
      leave_out_mtp();
    if (args_.has("model_parallel_size")) editor_.set_count("model_parallel_size", grid_.tp);
    if (grid_.tp == 1) editor_.set_flag("sequence_parallel", false);
    editor_.set_text("ckpt_format", is_dist_ ? "torch_dist" : "torch");
    editor_.set_flag("use_dist_ckpt", is_dist_);
    editor_.set_flag("no_save_rng", true);
    editor_.set_flag("no_save_optim", !model_.optimizer);
    if (spelling_ != Spelling::kLegacy) {
      editor_.set_flag("use_legacy_models", false);
      editor_.set_text("transformer_impl",
                       spelling_ == Spelling::kLocal ? "local" : "transformer_engine");
      editor_.set_flag("moe_grouped_gemm", spelling_ == Spelling::kGroupedExperts);
    }
    if (const std::optional<DType> dtype = main_dtype(model_.weights())) {
      editor_.set("params_dtype", editor_.arena().global("torch", name_of(*dtype)));
      editor_.set_flag("bf16", dtype == DType::kBFloat16);
      editor_.set_flag("fp16", dtype == DType::kFloat16);
    }
    model_.set_extra("args", editor_.finish());
  }

  void leave_out_mtp() {
    editor_.set("mtp_num_layers", {});
    const Settings edited(editor_.finish(), "");
    if (edited.is_set("hybrid_layer_pattern"))
      editor_.set_text("hybrid_layer_pattern", hybrid_pattern_in(edited));
  }

  void note_flags() {
    const MegatronFlags flags = flags_for(args_of(model_));
    notes_.add(formatted("Megatron 0.21 loads it with: {}", flags.line));
    if (flags.without_flag.empty()) return;
    notes_.warn(formatted("Megatron has no flags for these, so the job must set them in code: {}",
                          join(flags.without_flag, ", ")));
  }

  Checkpoint model_;
  const WriteOptions& options_;
  bool is_dist_;
  Notes& notes_;
  Settings args_;
  ArgsEditor editor_;
  Grid grid_;
  Spelling spelling_ = Spelling::kLocal;
  /// Whether the parameters are still in the order in which a model of this spelling saved them.
  bool has_saved_order_ = false;
  /// Whether they are in the order of a save of the new job.
  bool has_order_of_job_ = false;
};

}  // namespace

MegatronTarget prepare_for_megatron(Checkpoint source, const WriteOptions& options, bool is_dist,
                                    Notes& notes) {
  return Preparation(std::move(source), options, is_dist, notes).run();
}

}  // namespace reshard
