#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "containers/pickle/pickle.h"
#include "engine/read/replicas.h"
#include "formats/deepspeed/driver.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/write/write.h"
#include "state/adam.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/optimizer_tree.h"
#include "state/tied_head.h"
#include "state/training_tree.h"

namespace reshard::deepspeed {
namespace {

using Kind = Parameter::Kind;

Message like_hint() {
  return message("pass {} with a checkpoint of the job that is to resume, or {}", option::kLike,
                 option::kOptimizer(false));
}

/// The form of Adam that the job has, or nothing if it is taken to have the source's optimizer. The
/// saved groups replace the job's, so they must have every setting that its Adam reads.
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
  const bool is_offloaded = offloads(config.section("zero_optimization"), "offload_optimizer");
  if (!is_foreign && !options.like && !is_offloaded) return std::nullopt;
  // The job makes its own optimizer, so the files get what any Adam would look for.
  return AdamForm{
      .step_dtype = std::nullopt, .has_step_in_group = true, .reads_bias_correction = true};
}

/// Guesses whether a tensor is a parameter or a buffer. Only stage 3 treats them differently, and
/// it refuses a wrong guess when it loads.
bool looks_like_a_parameter(const Parameter& parameter) {
  return parameter.weight && is_floating(parameter.weight->dtype()) &&
         (parameter.name.ends_with("weight") || contains(parameter.name, ".experts.") ||
          (parameter.name.ends_with("bias") && parameter.weight->rank() == 1));
}

/// Ties a head that equals the input embedding, since a DCP stores a tied head a second time.
void tie_head(Checkpoint& model) {
  std::vector<Parameter>& all = model.parameters;
  const auto head = std::ranges::find_if(all, is_head, &Parameter::name);
  const auto embedding = std::ranges::find_if(all, is_input_embedding, &Parameter::name);
  if (head == all.end() || embedding == all.end() || !head->slots.empty() || !head->weight ||
      !embedding->weight)
    return;
  if (are_identical(*head->weight, *embedding->weight))
    *head = {.name = head->name, .weight = embedding->weight};
}

/// Marks each parameter as trained, under the first of its names if it is tied. Stage 3 needs that
/// even without an optimizer, since it keeps the weights in the optimizer's files.
void mark_owners_as_trained(Checkpoint& model) {
  std::unordered_set<const void*> seen;
  for (Parameter& parameter : model.parameters) {
    parameter.slots.clear();
    const bool is_trained = parameter.kind == Kind::kTrainable ||
                            (parameter.kind == Kind::kUnknown && looks_like_a_parameter(parameter));
    const bool is_owner =
        parameter.weight && is_trained && seen.insert(parameter.weight->identity()).second;
    parameter.optimizer_name = is_owner ? parameter.name : "";
  }
}

/// A parameter without state is frozen, or has never had a gradient, and only `like` tells which.
/// DeepSpeed leaves a frozen one out of its group, and keeps zeros for an unused one.
void resolve_stateless(Checkpoint& model, const std::optional<Checkpoint>& like) {
  std::vector<OptimizerGroup>& groups = model.optimizer.value().groups;
  std::erase_if(groups, [](const OptimizerGroup& group) { return group.members.empty(); });
  const auto stateful = std::ranges::find_if(
      model.parameters, [](const Parameter& one) { return !one.slots.empty(); });
  if (stateful == model.parameters.end()) return;
  std::unordered_set<std::string> trained;
  for (const Parameter& one : like ? like->parameters : std::vector<Parameter>())
    trained.insert(without_wrappers(one.optimizer_name));
  std::vector<std::string> frozen;
  for (Parameter& parameter : model.parameters) {
    if (!parameter.slots.empty() || parameter.optimizer_name.empty()) continue;
    if (parameter.weight && trained.contains(without_wrappers(parameter.optimizer_name))) {
      for (const auto& [slot, tensor] : stateful->slots)
        parameter.slots.push_back(
            {slot,
             is_counter(slot) ? tensor : Tensor::zeros(tensor.dtype(), parameter.weight->shape())});
    } else {
      frozen.push_back(std::exchange(parameter.optimizer_name, ""));
      parameter.kind = Kind::kFrozen;
    }
  }
  const std::unordered_set<std::string> gone(frozen.begin(), frozen.end());
  for (OptimizerGroup& group : groups)
    std::erase_if(group.members, [&](const std::string& name) { return gone.contains(name); });
  // peft freezes the base model, and trains all else.
  if (is_adapter(model.weights()))
    std::erase_if(frozen, [](const std::string& name) { return !saved_adapter_name(name); });
  if (frozen.empty() || like) return;
  throw ambiguous(
      "{}: these have no optimizer state, and DeepSpeed's layout depends on whether they are "
      "frozen or only unused:",
      model.origin.path)
      .with_details(frozen)
      .with_hint(like_hint());
}

void require_model_order(const Checkpoint& model, Notes& notes) {
  const std::vector<OptimizerGroup>& groups = model.optimizer.value().groups;
  if (groups.empty() || model.optimizer.value().is_flattened) {
    throw ambiguous(
        "{}: it does not record the optimizer's groups in their order, and DeepSpeed loads by "
        "position",
        model.origin.path)
        .with_hint(like_hint());
  }
  std::unordered_map<std::string, size_t> positions;
  for (const Parameter& parameter : model.parameters)
    positions.emplace(parameter.optimizer_name, positions.size());
  const auto is_in_order = [&](const OptimizerGroup& group) {
    return std::ranges::is_sorted(group.members, {},
                                  [&](const std::string& name) { return positions[name]; });
  };
  if (!std::ranges::all_of(groups, is_in_order)) {
    throw ambiguous(
        "{}: its groups list their parameters in another order than its weights, and DeepSpeed "
        "loads by position",
        model.origin.path)
        .with_hint(like_hint());
  }
  notes.add(
      "DeepSpeed loads by position: give its optimizer the source's groups, in the model's "
      "order");
}

/// Gives a group the settings of its next member. Returns false if those before it had others.
bool take_settings(const Document& settings, const OptimizerGroup& of_job, OptimizerGroup& group) {
  if (settings.root.fields().empty()) return true;
  const bool is_first =
      group.members.empty() || settings.root.identity() == group.settings.root.identity();
  const auto shared =
      is_first ? settings : shared_settings(group.settings, settings, of_job.settings.root);
  group.settings = shared.value_or(settings);
  return shared.has_value();
}

/// Takes the groups and their order from `like`. Their settings stay the model's, if it has any.
void take_groups_of(const Checkpoint& like, Checkpoint& model) {
  std::vector<OptimizerGroup>& groups = model.optimizer.value().groups;
  if (!like.optimizer || !like.optimizer->has_names || like.optimizer->is_flattened)
    throw usage_error("{}: it has no optimizer whose groups name their parameters in order",
                      like.origin.path);
  std::unordered_map<std::string, std::pair<std::string, Document>> own;
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.optimizer_name.empty())
      own[without_wrappers(parameter.optimizer_name)].first = parameter.optimizer_name;
  }
  for (const OptimizerGroup& group : groups) {
    for (const std::string& member : group.members)
      own[without_wrappers(member)].second = group.settings;
  }
  std::vector<std::string> mismatches;
  groups.clear();
  for (const OptimizerGroup& of_job : like.optimizer->groups) {
    OptimizerGroup& group = groups.emplace_back(OptimizerGroup{of_job.settings});
    for (const std::string& member : of_job.members) {
      const auto found = own.extract(without_wrappers(member));
      if (!found) {
        mismatches.push_back(formatted("'{}' is not in the source's optimizer", member));
        continue;
      }
      const auto& [name, settings] = found.mapped();
      if (!take_settings(settings, of_job, group))
        mismatches.push_back(
            formatted("'{}' has other settings than '{}'", name, group.members[0]));
      group.members.push_back(name);
    }
  }
  for (const auto& [name, entry] : own)
    mismatches.push_back(formatted("'{}' is not in the base's optimizer", name));
  if (mismatches.empty()) return;
  throw usage_error("the optimizer's groups do not match those of {}:", like.origin.path)
      .with_details(mismatches);
}

void make_trainable(Parameter& parameter) {
  parameter.kind = Kind::kTrainable;
  if (!parameter.master && !parameter.weight)
    throw Malformed("the optimizer has '{}', and the model does not", parameter.optimizer_name);
  parameter.master =
      (parameter.master ? *parameter.master : *parameter.weight).cast(DType::kFloat32);
  for (auto& [slot, tensor] : parameter.slots) {
    if (slot != "step" && is_floating(tensor.dtype())) tensor = tensor.cast(DType::kFloat32);
  }
}

void resolve_kinds(Checkpoint& model, const std::optional<Checkpoint>& like, Notes& notes) {
  std::unordered_map<std::string, Kind> in_like;
  std::vector<std::string> buffers;
  for (const Parameter& parameter : like ? like->parameters : std::vector<Parameter>())
    in_like.emplace(parameter.name, parameter.kind);
  for (Parameter& parameter : model.parameters) {
    if (parameter.kind == Kind::kUnknown) parameter.kind = in_like[parameter.name];
    if (parameter.kind == Kind::kUnknown) {
      parameter.kind = looks_like_a_parameter(parameter) ? Kind::kFrozen : Kind::kBuffer;
      if (parameter.kind == Kind::kBuffer && parameter.optimizer_name.empty())
        buffers.push_back(parameter.name);
    }
    if (!parameter.optimizer_name.empty()) make_trainable(parameter);
  }
  if (!buffers.empty())
    notes.add(message("took these as buffers; if one is a frozen parameter, stage 3 needs {}",
                      option::kLike),
              buffers);
}

}  // namespace

void prepare_model(Checkpoint& model, const WriteOptions& options, Notes& notes) {
  const std::optional<AdamForm> adam = adam_of_job(model, options);
  const bool is_foreign = model.origin.format != kDeepSpeedFormat;
  if (is_foreign) tie_head(model);
  if (model.optimizer) {
    require_named_optimizer(model);
    if (adam) copy_steps_from_groups(model);
    if (is_foreign) resolve_stateless(model, options.like);
    if (options.like) take_groups_of(*options.like, model);
    if (!options.like && is_foreign) require_model_order(model, notes);
    if (adam) fit_adam(model, *adam);
  } else if (!is_pipeline(model_file_of(model))) {
    // A pipeline never runs in stage 3, and its param_shapes says what is trained.
    mark_owners_as_trained(model);
  }
  resolve_kinds(model, options.like, notes);
}

}  // namespace reshard::deepspeed
