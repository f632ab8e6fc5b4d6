#include "formats/deepspeed/write/prepare.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "containers/pickle/pickle.h"
#include "engine/read/replicas.h"
#include "formats/deepspeed/driver.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/job.h"
#include "state/adam.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/tied_head.h"
#include "state/training_tree.h"

namespace reshard::deepspeed {
namespace {

using Kind = Parameter::Kind;
Message like_hint() {
  return message("pass {} with a checkpoint of the job that is to resume, or {}", option::kLike,
                 option::kOptimizer(false));
}

/// The saved groups replace the job's, so they must have all that its Adam reads. Unset if the
/// job is taken to have the source's optimizer.
std::optional<AdamForm> adam_of_job(const Checkpoint& source, const WriteOptions& options) {
  const bool is_foreign = source.origin.format != kDeepSpeedFormat;
  if (follows_like(options)) {
    if (const std::optional<AdamForm> form = AdamForm::of(*options.like)) return form;
  }
  const Settings config = options.job_config.value_or(Settings({}, ""));
  const Settings optimizer = config.section("optimizer");
  const bool is_adam = is_one_of(lowercase(optimizer.text("type")), {"adam", "adamw"});
  if (is_adam && optimizer.section("params").is_set("torch_adam")) return AdamForm();
  if (is_adam)
    return AdamForm{
        .step_dtype = DType::kInt64, .reads_bias_correction = true, .lacks_variants = true};
  const std::string_view offload =
      config.section("zero_optimization").section("offload_optimizer").text("device");
  if (!is_foreign && !options.like && is_one_of(offload, {"", "none"})) return std::nullopt;
  // The job makes its own optimizer, so the files get what any Adam would look for.
  return AdamForm{
      .step_dtype = std::nullopt, .has_step_in_group = true, .reads_bias_correction = true};
}

class ModelPreparation {
 public:
  ModelPreparation(Checkpoint& model, const WriteOptions& options, WritePlan& result)
      : model_(model),
        like_(options.like),
        adam_(adam_of_job(model, options)),
        result_(result),
        where_(model.origin.path.string()) {}

  void run() {
    const bool is_foreign = model_.origin.format != kDeepSpeedFormat;
    if (is_foreign) tie_head();
    if (!model_.optimizer) {
      // A pipeline never runs in stage 3, and its param_shapes says what is trained.
      if (!is_pipeline(template_of(model_, kModelTemplate))) mark_owners_as_trained();
    } else {
      require_named_optimizer(model_);
      if (adam_) copy_steps_from_groups(model_);
      if (is_foreign) settle_stateless();
      if (like_) {
        follow_like(*like_);
      } else if (is_foreign) {
        check_order();
      }
      if (adam_) fit_adam(model_, *adam_);
    }
    settle_kinds();
  }

 private:
  std::vector<OptimizerGroup>& groups() { return model_.optimizer.value().groups; }

  /// A DCP stores a tied head a second time.
  void tie_head() {
    std::vector<Parameter>& all = model_.parameters;
    const auto head = std::ranges::find_if(all, is_head, &Parameter::name);
    const auto embedding = std::ranges::find_if(all, is_input_embedding, &Parameter::name);
    if (head == all.end() || embedding == all.end() || !head->slots.empty() || !head->weight ||
        !embedding->weight)
      return;
    if (are_identical(*head->weight, *embedding->weight))
      *head = {.name = head->name, .weight = embedding->weight};
  }

  /// For stage 3, which keeps the weights in the optimizer's files and can load them by name.
  void mark_owners_as_trained() {
    std::unordered_set<const void*> seen;
    for (Parameter& parameter : model_.parameters) {
      parameter.slots.clear();
      const bool is_trained =
          parameter.kind == Kind::kTrainable ||
          (parameter.kind == Kind::kUnknown && looks_like_a_parameter(parameter));
      const bool is_owner =
          parameter.weight && is_trained && seen.insert(parameter.weight->identity()).second;
      parameter.optimizer_name = is_owner ? parameter.name : "";
    }
  }

  /// A parameter without state is frozen, or has never had a gradient; only the base tells which.
  /// DeepSpeed takes the first kind out of its group, and has zeros for the second.
  void settle_stateless() {
    std::erase_if(groups(), [](const OptimizerGroup& group) { return group.members.empty(); });
    const auto stateful = std::ranges::find_if(
        model_.parameters, [](const Parameter& one) { return !one.slots.empty(); });
    if (stateful == model_.parameters.end()) return;
    std::unordered_set<std::string> trained;
    for (const Parameter& one : like_ ? like_->parameters : std::vector<Parameter>())
      trained.insert(without_wrappers(one.optimizer_name));
    std::vector<std::string> frozen;
    for (Parameter& parameter : model_.parameters) {
      if (!parameter.slots.empty() || parameter.optimizer_name.empty()) continue;
      if (parameter.weight && trained.contains(without_wrappers(parameter.optimizer_name))) {
        for (const auto& [slot, tensor] : stateful->slots)
          parameter.slots.push_back(
              {slot, is_counter(slot) ? tensor
                                      : Tensor::zeros(tensor.dtype(), parameter.weight->shape())});
      } else {
        frozen.push_back(std::exchange(parameter.optimizer_name, ""));
        parameter.kind = Kind::kFrozen;
      }
    }
    const std::unordered_set<std::string> gone(frozen.begin(), frozen.end());
    for (OptimizerGroup& group : groups())
      std::erase_if(group.members, [&](const std::string& name) { return gone.contains(name); });
    // peft freezes the base model, and trains all else.
    if (is_adapter(model_.weights()))
      std::erase_if(frozen, [](const std::string& name) { return !saved_adapter_name(name); });
    if (frozen.empty() || like_) return;
    throw ambiguous(
        "{}: these have no optimizer state, and DeepSpeed's layout depends on whether they are "
        "frozen or only unused:",
        where_)
        .with_details(frozen)
        .with_hint(like_hint());
  }

  void check_order() {
    if (groups().empty() || model_.optimizer.value().is_flattened) {
      throw ambiguous(
          "{}: it does not record the optimizer's groups in their order, and DeepSpeed loads by "
          "position",
          where_)
          .with_hint(like_hint());
    }
    std::unordered_map<std::string, size_t> positions;
    for (const Parameter& parameter : model_.parameters)
      positions.emplace(parameter.optimizer_name, positions.size());
    const auto is_in_order = [&](const OptimizerGroup& group) {
      return std::ranges::is_sorted(group.members, {},
                                    [&](const std::string& name) { return positions[name]; });
    };
    if (!std::ranges::all_of(groups(), is_in_order)) {
      throw ambiguous(
          "{}: its groups list their parameters in another order than its weights, and DeepSpeed "
          "loads by position",
          where_)
          .with_hint(like_hint());
    }
    result_.notes.add(
        "DeepSpeed loads by position: give its optimizer the source's groups, in the model's "
        "order");
  }

  /// The groups and their order are the base's, and the settings the source's if it has any.
  void follow_like(const Checkpoint& like) {
    if (!like.optimizer || !like.optimizer->has_names || like.optimizer->is_flattened)
      throw usage_error("{}: it has no optimizer whose groups name their parameters in order",
                        like.origin.path);
    std::unordered_map<std::string, std::pair<std::string, Document>> own;
    for (const Parameter& parameter : model_.parameters) {
      if (!parameter.optimizer_name.empty())
        own[without_wrappers(parameter.optimizer_name)].first = parameter.optimizer_name;
    }
    for (const OptimizerGroup& group : groups()) {
      for (const std::string& member : group.members)
        own[without_wrappers(member)].second = group.settings;
    }
    std::vector<std::string> mismatches;
    groups().clear();
    for (const OptimizerGroup& wanted : like.optimizer->groups) {
      OptimizerGroup& group = groups().emplace_back(OptimizerGroup{wanted.settings});
      for (const std::string& member : wanted.members) {
        const auto found = own.extract(without_wrappers(member));
        if (!found) {
          mismatches.push_back(formatted("'{}' is not in the source's optimizer", member));
          continue;
        }
        const auto& [name, settings] = found.mapped();
        if (!settings.root.fields().empty()) {
          if (!group.members.empty() && pickle(settings.root) != pickle(group.settings.root))
            mismatches.push_back(
                formatted("'{}' has other settings than '{}'", name, group.members[0]));
          group.settings = settings;
        }
        group.members.push_back(name);
      }
    }
    for (const auto& [name, entry] : own)
      mismatches.push_back(formatted("'{}' is not in the base's optimizer", name));
    if (mismatches.empty()) return;
    throw usage_error("the optimizer's groups do not match those of {}:", like.origin.path)
        .with_details(mismatches);
  }

  /// Only stage 3 tells these apart, and refuses a wrong choice when it loads.
  static bool looks_like_a_parameter(const Parameter& parameter) {
    return parameter.weight && is_floating(parameter.weight->dtype()) &&
           (parameter.name.ends_with("weight") ||
            (parameter.name.ends_with("bias") && parameter.weight->rank() == 1));
  }

  static void make_trainable(Parameter& parameter) {
    parameter.kind = Kind::kTrainable;
    if (!parameter.master && !parameter.weight)
      throw Malformed("the optimizer has '{}', and the model does not", parameter.optimizer_name);
    parameter.master =
        (parameter.master ? *parameter.master : *parameter.weight).cast(DType::kFloat32);
    for (auto& [slot, tensor] : parameter.slots) {
      if (slot != "step" && is_floating(tensor.dtype())) tensor = tensor.cast(DType::kFloat32);
    }
  }

  void settle_kinds() {
    std::unordered_map<std::string, Kind> in_like;
    std::vector<std::string> buffers;
    for (const Parameter& parameter : like_ ? like_->parameters : std::vector<Parameter>())
      in_like.emplace(parameter.name, parameter.kind);
    for (Parameter& parameter : model_.parameters) {
      if (parameter.kind == Kind::kUnknown) parameter.kind = in_like[parameter.name];
      if (parameter.kind == Kind::kUnknown) {
        parameter.kind = looks_like_a_parameter(parameter) ? Kind::kFrozen : Kind::kBuffer;
        if (parameter.kind == Kind::kBuffer && parameter.optimizer_name.empty())
          buffers.push_back(parameter.name);
      }
      if (!parameter.optimizer_name.empty()) make_trainable(parameter);
    }
    if (!buffers.empty())
      result_.notes.add(
          message("took these as buffers; if one is a frozen parameter, stage 3 needs {}",
                  option::kLike),
          buffers);
  }

  Checkpoint& model_;
  const std::optional<Checkpoint>& like_;
  std::optional<AdamForm> adam_;
  WritePlan& result_;
  std::string where_;
};

}  // namespace

void prepare_model(Checkpoint& model, const WriteOptions& options, WritePlan& result) {
  ModelPreparation(model, options, result).run();
}

}  // namespace reshard::deepspeed
