#include <unordered_set>

#include "base/text.h"
#include "containers/stored_files.h"
#include "jobs/convert/steps.h"
#include "jobs/diff/diff.h"
#include "jobs/verify/verify.h"
#include "state/adam.h"

namespace reshard {
namespace {

void require_equal(const Comparison& comparison) {
  if (comparison.mismatches.empty()) return;
  const auto lines = mapped(comparison.mismatches, [](const Mismatch& one) {
    return formatted("{} '{}': {}", name_of(one.part), one.name, one.message);
  });
  throw damaged("{}: the output (B) does not read back as the source (A):", option::kVerify)
      .with_details(lines);
}

void require_sound(const Located& output, const ReadOptions& options) {
  const Verdict verdict = verify_headers(output, options);
  if (verdict.problems.empty()) return;
  const auto lines =
      mapped(verdict.problems, [](const Problem& problem) { return problem.error.message(); });
  throw damaged("{}: the output is not sound:", option::kVerify).with_details(lines);
}

/// ZeRO has zeros for a parameter that has never had a gradient, where PyTorch has nothing.
void ignore_new_slots(const Checkpoint& source, Checkpoint& output) {
  std::unordered_set<std::string_view> stateless;
  for (const Parameter& parameter : source.parameters) {
    if (parameter.slots.empty()) stateless.insert(parameter.optimizer_name);
  }
  for (Parameter& parameter : output.parameters) {
    if (stateless.contains(parameter.optimizer_name)) parameter.slots.clear();
  }
}

/// A run that joins a Megatron job takes that job's settings, except for those of its moments.
void keep_only_moments(Checkpoint& source) {
  copy_steps_from_groups(source);
  const auto arena = std::make_shared<Arena>();
  for (OptimizerGroup& group : source.optimizer.value().groups) {
    const Value all = arena->retain(group.settings);
    group.settings = {arena, arena->dict({{"betas", all.get("betas")}, {"eps", all.get("eps")}})};
  }
  for (Parameter& parameter : source.parameters) {
    for (NamedTensor& slot : parameter.slots) slot.tensor = slot.tensor.cast(DType::kFloat32);
  }
}

void require_same_model(Checkpoint source, Checkpoint output, const DiffOptions& options) {
  // A stage of a pipeline may have no weights.
  if (source.parameters.empty() && output.parameters.empty()) return;
  if (output.origin.format.framework == Framework::kDeepSpeed) ignore_new_slots(source, output);
  if (source.optimizer && output.origin.format.framework == Framework::kMegatron &&
      source.origin.format.framework != Framework::kMegatron)
    keep_only_moments(source);
  const bool has_slots = !options.part && !source.optimizer_state().empty();
  const Comparison comparison = diff_models({std::move(source), std::move(output)}, options);
  require_equal(comparison);
  if (comparison.parts.front() != Part::kModel ||
      (has_slots && comparison.parts.back() != Part::kOptimizer))
    throw damaged("{}: the output reads back without its weights or its optimizer",
                  option::kVerify);
}

/// The options that a user would need to read the output.
ReadOptions options_for_output(const Checkpoint& source, const ConvertOptions& options,
                               const FormatInfo& format) {
  ReadOptions reading = read_options(
      source.origin.path.context(),
      {.rules = options.source.rules, .ignored_settings = options.source.ignored_settings},
      {.optimizer = source.optimizer ? PartsToRead::Need::kYes : PartsToRead::Need::kNo});
  reading.rules.tensor_ranks.reset();  // That is the source's number.
  if (source.optimizer && source.optimizer->has_names)
    reading.parts.order = PartsToRead::Order::kModelIfItFits;
  if (!source.model_ranks.empty()) reading.parts.kept_degrees.emplace();
  if (format.is_one_tree && !options.source.key.empty())
    reading.parts.key = dotted(source.origin.weights_key);
  return reading;
}

}  // namespace

OutputCheck check_weight_files(std::function<std::vector<NamedTensor>()> open_source,
                               const Plan& plan) {
  return [open_source = std::move(open_source), &plan](const Location& folder) {
    // The last file is the index, if there are shards.
    const Location whole = folder / plan.outputs.back().name;
    require_sound(locate(whole, {}), {.parts = {.key = "."}});
    std::vector<NamedTensor> found;
    for (const Output& output : plan.outputs) {
      if (!output.holds_weights) continue;
      for (const Leaf& leaf : read_state_file(folder / output.name).leaves) {
        if (leaf.tensor() != nullptr) found.push_back({dotted(leaf.path), *leaf.tensor()});
      }
    }
    require_equal(diff_tensors(open_source(), found, folder.context()));
  };
}

OutputCheck check_checkpoint(std::function<Checkpoint()> open_source, const ConvertOptions& options,
                             const FormatInfo& format) {
  return [open_source = std::move(open_source), &options, format](const Location& folder) {
    Checkpoint source = open_source();
    SourceOptions choice;
    if (format.is_of_accelerate) choice.model_index = source.origin.model_index;
    const Located located = locate(folder, choice);
    const ReadOptions reading = options_for_output(source, options, format);
    require_sound(located, reading);
    Checkpoint output = read_checked(located, reading);

    DiffOptions comparing{.selection = {.keep_wrappers = true}, .vocab_size = options.vocab_size};
    if (!source.optimizer) comparing.part = Part::kModel;
    if (output.model_ranks.size() != source.model_ranks.size())
      throw damaged("{}: the output reads back with other model-parallel ranks", option::kVerify);
    for (size_t rank = 0; rank < source.model_ranks.size(); ++rank)
      require_same_model(source.model_ranks[rank], output.model_ranks[rank], comparing);
    if (source.model_ranks.empty())
      require_same_model(std::move(source), std::move(output), comparing);
  };
}

}  // namespace reshard
