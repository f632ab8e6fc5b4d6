#include "jobs/diff/align.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "models/blocks/norms.h"
#include "models/families/meta_names.h"
#include "models/megatron/args.h"
#include "models/megatron/fsdp.h"
#include "models/rules/builtin.h"
#include "state/adam.h"
#include "state/names.h"
#include "state/parameters.h"
#include "transforms/arithmetic/dequantize.h"
#include "transforms/common_form.h"
#include "transforms/respell.h"
#include "transforms/select.h"
#include "transforms/translate.h"

namespace reshard {
namespace {

using Models = std::array<Checkpoint, 2>;

/// Calls `step(own, other, arguments...)` with each checkpoint as `own` in turn.
void on_both_sides(Models& models, const auto& step, auto&&... arguments) {
  step(models[0], models[1], arguments...);
  step(models[1], models[0], arguments...);
}

bool share_most_names(const Models& models) {
  std::unordered_set<std::string_view> names;
  for (const Parameter& parameter : models[0].parameters) names.insert(parameter.name);
  const auto is_shared = [&](const Parameter& one) { return names.contains(one.name); };
  return 2 * std::ranges::count_if(models[1].parameters, is_shared) >
         std::min(std::ssize(names), std::ssize(models[1].parameters));
}

/// Whether `own` is the merged optimizer state of `other`. Such a file has no weights to show its
/// model's family, so it could not be renamed, and `other` must not be renamed either.
bool is_merged_state_of(const Checkpoint& own, const Checkpoint& other) {
  if (own.optimizer || own.parameters.empty() || own.parameters[0].weight) return false;
  std::unordered_set<std::string_view> names;
  for (const Parameter& parameter : other.parameters) names.insert(parameter.optimizer_name);
  return std::ranges::all_of(own.parameters, [&](const Parameter& one) {
    return !one.weight && names.contains(one.optimizer_name);
  });
}

/// A translation may have added 1 to a norm or taken it away, in float32. That rounds, so the other
/// side's norm is taken there and back in the same way.
void round_like_recentred(Checkpoint& own, const Checkpoint& other) {
  for (Parameter& parameter : own.parameters) {
    const auto moved = other.recentred_norms.find(parameter.name);
    if (moved == other.recentred_norms.end() || own.recentred_norms.contains(parameter.name))
      continue;
    for (std::optional<Tensor>* tensor : {&parameter.weight, &parameter.master}) {
      if (*tensor) *tensor = plus(plus(**tensor, -moved->second), moved->second);
    }
  }
}

/// Translates Megatron's and Meta's names into those of transformers, if the two sides have
/// different kinds of names. Returns whether they have.
bool translate(Models& models, std::optional<int64_t> vocabulary, Notes& notes) {
  const std::array schemes{name_scheme_of(models[0].parameters),
                           name_scheme_of(models[1].parameters)};
  const bool are_all_megatrons = std::ranges::all_of(schemes, [](NameScheme scheme) {
    return scheme == NameScheme::kMegatronCore || scheme == NameScheme::kMegatronLegacy;
  });
  const bool are_alike = schemes[0] == schemes[1] && (schemes[0] != NameScheme::kMeta ||
                                                      meta_dialect_of(models[0].parameters) ==
                                                          meta_dialect_of(models[1].parameters));
  if (are_alike || are_all_megatrons || (schemes[0] != schemes[1] && share_most_names(models)) ||
      models[0].weights().empty() || models[1].weights().empty())
    return false;
  for (size_t side = 0; side < 2; ++side) {
    Checkpoint& model = models.at(side);
    if (!has_foreign_names(model)) continue;
    const bool is_other_published = schemes.at(1 - side) == NameScheme::kUnknown;
    translate_for_transformers(model, {.like = is_other_published ? &models.at(1 - side) : nullptr,
                                       .vocabulary = vocabulary,
                                       .makes_config = false});
    notes.add(model.notes);
  }
  on_both_sides(models, round_like_recentred);
  return true;
}

/// Whether the rows that `own` has beyond the vocabulary of `other` can be padding.
bool can_be_padded_like(Checkpoint& own, const Checkpoint& other) {
  const int64_t multiple = args_of(other).count("make_vocab_size_divisible_by").value_or(1);
  return std::ranges::all_of(padded_parameters(own), [&](const Parameter* one) {
    const Parameter* twin = find_parameter(other.parameters, one->name);
    return twin != nullptr && twin->weight &&
           (shape_of(*twin) == shape_of(*one) ||
            (multiple > 1 && shape_of(*one)[0] % multiple == 0));
  });
}

/// Adds rows of zeros to the embeddings of `own` where `other` may have padded its own.
void pad_with_zeros(Checkpoint& own, const Checkpoint& other) {
  if (other.origin.format.framework != Framework::kMegatron && !(other.origin.degrees.tp > 1))
    return;
  for (Parameter* shorter : padded_parameters(own)) {
    const Parameter* longer = find_parameter(other.parameters, shorter->name);
    if (longer != nullptr && longer->weight && longer->weight->rank() > 0 &&
        shape_of(*longer)[0] > shape_of(*shorter)[0])
      *shorter = with_rows(*shorter, shape_of(*longer)[0]);
  }
}

/// Rows beyond the recorded vocabulary are padding. Without a record, only rows of zeros are.
void match_vocabularies(Models& models, std::optional<int64_t> given, Notes& notes) {
  if (models[0].weights().empty() || models[1].weights().empty()) return;
  std::array sizes{recorded_vocabulary(models[0]), recorded_vocabulary(models[1])};
  if (given) sizes.fill(given);
  for (size_t side = 0; side < 2; ++side) {
    if (sizes.at(side) || !sizes.at(1 - side) ||
        !can_be_padded_like(models.at(side), models.at(1 - side)))
      continue;
    sizes.at(side) = sizes.at(1 - side);
    notes.add(formatted("rows beyond the {} tokens count as padding", *sizes.at(side)));
  }
  for (size_t side = 0; side < 2; ++side) {
    if (sizes.at(side)) trim_vocabulary(models.at(side), *sizes.at(side));
  }
  if (!sizes[0] && !sizes[1]) on_both_sides(models, pad_with_zeros);
}

/// Applies the selection to both sides. A pattern gets a warning only if it matches on neither.
void select(Models& models, const Selection& selection, Notes& notes) {
  for (Checkpoint& model : models) {
    model.notes = {};
    model = select_parameters(std::move(model), selection, {CastPolicy::Kind::kEverything});
  }
  for (const Note& note : models[0].notes) {
    if (note.level == Note::Level::kWarning && models[1].notes.contains(note)) notes.add(note);
  }
}

/// Under mixed precision, FSDP's weights are what DeepSpeed and Megatron call master weights. An
/// export in float32 may have either, and is taken for the widened weights if a cast is expected.
void match_masters(Checkpoint& own, const Checkpoint& other, bool expects_cast, Notes& notes) {
  const auto first = std::ranges::find_if(own.parameters, [](const Parameter& one) {
    return one.weight && one.master && one.weight->dtype() != one.master->dtype();
  });
  if (first == own.parameters.end() || !other.master_weights().empty()) return;
  const auto twin =
      std::ranges::find(other.parameters, without_wrappers(first->name),
                        [](const Parameter& one) { return without_wrappers(one.name); });
  if (twin == other.parameters.end() || !twin->weight) return;
  const DType dtype = twin->weight->dtype();
  const bool is_like_master = other.optimizer || (!expects_cast && dtype == first->master->dtype());
  if (dtype == first->weight->dtype() || !is_like_master) return;
  for (Parameter& parameter : own.parameters) {
    if (parameter.weight && parameter.master) parameter.weight = parameter.master;
    parameter.master.reset();
  }
  notes.add(formatted("took the master weights of {} as its weights, as {} does", own.origin.path,
                      other.origin.path));
}

/// ZeRO-3 saves no weights, so its own are always the master weights as torch rounds them. Some
/// jobs of Megatron round theirs otherwise, and then only the master weights can be compared.
void match_derived_weights(Checkpoint& own, const Checkpoint& other) {
  const Settings args = args_of(own);
  const bool rounds_otherwise =
      args.is_set("use_precision_aware_optimizer") || !quantizing_setting(args).empty();
  if (!rounds_otherwise || std::ranges::none_of(other.parameters, is_rounded_master)) return;
  for (Parameter& parameter : own.parameters) {
    if (parameter.weight && parameter.master && is_floating(parameter.weight->dtype()))
      parameter.weight = parameter.master->cast(parameter.weight->dtype());
  }
}

/// A step is the same in any place and type in which an Adam keeps it. A file of merged state has
/// no groups, so the step of a group counts only if the other side has steps for its parameters.
void match_steps(Models& models) {
  if (!models[0].optimizer || !models[1].optimizer) return;
  const auto has_steps = [](const Checkpoint& model) {
    return std::ranges::any_of(
        model.parameters, [](const Parameter& one) { return find_slot(one, "step").has_value(); });
  };
  const auto has_groups = [](const Checkpoint& model) { return !model.optimizer->groups.empty(); };
  if (std::ranges::none_of(models, has_steps) && !std::ranges::all_of(models, has_groups)) return;
  const auto arena = std::make_shared<Arena>();
  for (Checkpoint& model : models) {
    count_steps_as_torch(model);
    for (OptimizerGroup& group : model.optimizer.value().groups) {
      if (group.settings.root.find("betas"))
        group.settings = {arena, arena->without(arena->retain(group.settings), "step")};
    }
  }
}

/// ZeRO keeps all of its state in float32, so it widens that of any other optimizer.
void match_zero_state(Models& models) {
  if (models[0].origin.format.framework != Framework::kDeepSpeed &&
      models[1].origin.format.framework != Framework::kDeepSpeed)
    return;
  for (Checkpoint& model : models) {
    for (Parameter& parameter : model.parameters) {
      if (parameter.master && is_narrow_float(*parameter.master))
        parameter.master = parameter.master->cast(DType::kFloat32);
      for (auto& [slot, tensor] : parameter.slots) {
        if (slot != "step" && is_narrow_float(tensor)) tensor = tensor.cast(DType::kFloat32);
      }
    }
  }
}

/// When a run under mixed precision changes its type, its weights are rounded from the master
/// weights anew. Rounding the old weights would round twice, and give other bits.
void match_roundings(Models& models, DType dtype) {
  if (models[0].master_weights().empty() || models[1].master_weights().empty() ||
      main_dtype(models[0].weights()) == main_dtype(models[1].weights()))
    return;
  for (Checkpoint& model : models) {
    for (Parameter& parameter : model.parameters) {
      if (parameter.weight && parameter.master && parameter.weight->dtype() != dtype)
        parameter.weight = parameter.master;
    }
  }
}

/// Drops a blank optimizer with its master weights, which may be only the weights, widened.
void drop_blank_optimizer(Checkpoint& model) {
  if (!has_blank_optimizer(model)) return;
  model.optimizer.reset();
  for (Parameter& parameter : model.parameters) parameter.master.reset();
}

/// State under names cannot be paired with state under positions.
void require_comparable_optimizers(Models& models, const DiffOptions& options, Notes& notes) {
  if (!models[0].optimizer || !models[1].optimizer ||
      models[0].optimizer->has_names == models[1].optimizer->has_names)
    return;
  const Checkpoint& unnamed = models.at(models[0].optimizer->has_names ? 1 : 0);
  const Error error =
      ambiguous("{}: its optimizer's state has only positions, and the other's has names",
                unnamed.origin.path)
          .with_hint(message("if the optimizer was given model.parameters(), pass {}",
                             option::kOptimizerOrder("model")));
  if (options.part) throw Error(error);
  notes.add(note_of(error, "left out the optimizer: ", Note::Level::kWarning));
  for (Checkpoint& model : models) {
    model.optimizer.reset();
    for (Parameter& parameter : model.parameters) parameter.slots.clear();
    std::erase_if(model.parameters,
                  [](const Parameter& one) { return !one.weight && !one.master; });
  }
}

}  // namespace

void align(Models& models, const DiffOptions& options, Notes& notes) {
  if (is_of_megatron_fsdp(models[0]) != is_of_megatron_fsdp(models[1]))
    std::ranges::for_each(models, undo_megatron_fsdp);
  for (Checkpoint& model : models) {
    if (dequantizes(options.selection.dtype)) dequantize(model, options.selection.dtype);
  }
  if (!options.part) std::ranges::for_each(models, drop_blank_optimizer);
  for (size_t side = 0; side < 2; ++side) {
    take_merged_optimizer(models.at(side), models.at(1 - side));
    reduce_to_adapter(models.at(side), models.at(1 - side), notes);
  }
  require_comparable_optimizers(models, options, notes);
  match_steps(models);
  on_both_sides(models, match_derived_weights);
  const bool have_same_names =
      is_merged_state_of(models[0], models[1]) || is_merged_state_of(models[1], models[0]);
  if (!have_same_names && !translate(models, options.vocab_size, notes)) {
    if (std::ranges::all_of(models, has_known_qkv_order))
      std::ranges::for_each(models, to_common_qkv_order);
    std::ranges::for_each(models, to_common_names);
    std::ranges::for_each(models, spell_all_blocks_as_local);
    match_vocabularies(models, options.vocab_size, notes);
  }
  spell_alike(models);
  if (!options.part)
    on_both_sides(models, match_masters, options.tolerance || asks_for_cast(options.selection),
                  notes);
  match_zero_state(models);
  if (options.selection.dtype) match_roundings(models, *options.selection.dtype);
  select(models, options.selection, notes);
  if (models[0].origin.was_renamed) spell_alike(models);
  on_both_sides(models, tie_copies);
}

}  // namespace reshard
