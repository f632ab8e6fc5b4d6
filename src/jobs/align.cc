#include "jobs/align.h"

#include <algorithm>
#include <unordered_set>

#include "jobs/common_form.h"
#include "jobs/select.h"
#include "models/decoder/translate.h"
#include "models/experts.h"
#include "models/parameters.h"
#include "models/rules/builtin.h"

namespace reshard {
namespace {

using Models = std::array<Checkpoint, 2>;

bool share_most_names(const Models& models) {
  std::unordered_set<std::string_view> names;
  for (const Parameter& parameter : models[0].parameters) names.insert(parameter.name);
  const auto is_shared = [&](const Parameter& one) { return names.contains(one.name); };
  return 2 * std::ranges::count_if(models[1].parameters, is_shared) >
         std::min(std::ssize(names), std::ssize(models[1].parameters));
}

/// Megatron's and Meta's names meet any others in those of transformers.
bool translate(Models& models, Comparison& comparison) {
  const std::array families{family_of(models[0].parameters), family_of(models[1].parameters)};
  const bool are_all_megatrons = std::ranges::all_of(families, [](Family family) {
    return family == Family::kMegatronCore || family == Family::kMegatronLegacy;
  });
  if (families[0] == families[1] || are_all_megatrons || share_most_names(models) ||
      models[0].weights().empty() || models[1].weights().empty())
    return false;
  for (size_t side = 0; side < 2; ++side) {
    Checkpoint& model = models.at(side);
    if (!has_foreign_names(model)) continue;
    model.notes.clear();
    model.warnings.clear();
    const bool is_other_published = families.at(1 - side) == Family::kUnknown;
    translate_for_transformers(model,
                               {.like = is_other_published ? &models.at(1 - side) : nullptr});
    std::ranges::move(model.notes, std::back_inserter(comparison.notes));
    std::ranges::move(model.warnings, std::back_inserter(comparison.warnings));
  }
  return true;
}

/// Rows beyond the recorded vocabulary are padding. Without a record, only zeros are.
void match_vocabularies(Models& models) {
  const std::array sizes{recorded_vocabulary(models[0]), recorded_vocabulary(models[1])};
  for (size_t side = 0; side < 2; ++side) {
    if (const auto tokens = sizes.at(side) ? sizes.at(side) : sizes.at(1 - side))
      trim_vocabulary(models.at(side), *tokens);
  }
  if (sizes[0] || sizes[1]) return;
  for (size_t side = 0; side < 2; ++side) {
    const Checkpoint& other = models.at(1 - side);
    if (!other.origin.format.starts_with("megatron") && !(other.origin.degrees.tp > 1)) continue;
    for (Parameter* own : padded_parameters(models.at(side))) {
      const Parameter* longer = find_parameter(other.parameters, own->name);
      if (longer != nullptr && longer->weight && longer->weight->rank() > 0 &&
          shape_of(*longer)[0] > shape_of(*own)[0])
        *own = with_rows(*own, shape_of(*longer)[0]);
    }
  }
}

void match_experts(Models& models) {
  for (size_t side = 0; side < 2; ++side) {
    const std::optional<ExpertNames> names = expert_names_in(models.at(1 - side).weights());
    if (names && has_stacked_experts(models.at(side).weights()) &&
        split_experts(models.at(side).parameters, *names))
      follow_new_names(models.at(side));
  }
}

/// A pattern need only match on one side.
void select(Models& models, const Selection& selection, Comparison& comparison) {
  std::array<std::vector<std::string>, 2> warnings;
  for (size_t side = 0; side < 2; ++side) {
    Job job({});
    select_parameters(models.at(side), selection, job);
    warnings.at(side) = std::move(job).finish(0).warnings;
  }
  std::ranges::copy_if(
      warnings[0], std::back_inserter(comparison.warnings),
      [&](const std::string& text) { return std::ranges::count(warnings[1], text) > 0; });
}

/// Under mixed precision, FSDP's weights are what DeepSpeed and Megatron call master weights.
void match_masters(Models& models, Comparison& comparison) {
  for (size_t side = 0; side < 2; ++side) {
    Checkpoint& own = models.at(side);
    const Checkpoint& other = models.at(1 - side);
    const auto has_wide_twin = [&](const Parameter& one) {
      const Parameter* twin = find_parameter(other.parameters, one.name);
      return twin != nullptr && twin->weight && is_narrow_float(*one.weight) &&
             twin->weight->dtype() == one.master->dtype();
    };
    const auto first = std::ranges::find_if(
        own.parameters, [](const Parameter& one) { return one.weight && one.master; });
    if (first == own.parameters.end() || !other.master_weights().empty() || !has_wide_twin(*first))
      continue;
    for (Parameter& parameter : own.parameters) {
      if (parameter.weight && parameter.master) parameter.weight = parameter.master;
      parameter.master.reset();
    }
    comparison.notes.push_back(formatted("took the master weights of {} as its weights, as {} does",
                                         own.origin.path.string(), other.origin.path.string()));
  }
}

}  // namespace

void align(Models& models, const DiffOptions& options, Comparison& comparison) {
  if (!translate(models, comparison)) {
    if (std::ranges::all_of(models, has_known_qkv_order))
      std::ranges::for_each(models, to_common_qkv_order);
    std::ranges::for_each(models, to_common_names);
    match_vocabularies(models);
  }
  match_experts(models);
  select(models, options.selection, comparison);
  if (!options.part && !options.tolerance) match_masters(models, comparison);
}

}  // namespace reshard
