#include "jobs/convert/check_output.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "containers/state_file.h"
#include "jobs/diff/diff.h"
#include "jobs/verify/verify.h"
#include "state/tied_head.h"
#include "transforms/common_form.h"

namespace reshard {
namespace {

void require_equal(const Comparison& comparison) {
  if (comparison.mismatches.empty()) return;
  std::vector<std::string> lines;
  lines.reserve(comparison.mismatches.size());
  for (const Mismatch& one : comparison.mismatches)
    lines.push_back(formatted("{} '{}': {}", name_of(one.part), one.name, one.message));
  throw damaged("--verify: the output (B) does not read back as the source (A):")
      .with_details(std::move(lines));
}

void require_sound(const Verdict& verdict) {
  if (verdict.problems.empty()) return;
  std::vector<std::string> lines;
  lines.reserve(verdict.problems.size());
  for (const Problem& problem : verdict.problems) lines.push_back(problem.error.message());
  throw damaged("--verify: the output is not sound:").with_details(std::move(lines));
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

void require_same_model(Checkpoint source, Checkpoint output, const DiffOptions& options,
                        const ScanSettings& settings) {
  // A stage of a pipeline may have no weights.
  if (source.parameters.empty() && output.parameters.empty()) return;
  if (output.origin.format == "deepspeed") ignore_new_slots(source, output);
  const bool has_slots = !options.part && !source.optimizer_state().empty();
  const Comparison comparison =
      diff_models({std::move(source), std::move(output)}, options, settings);
  require_equal(comparison);
  if (comparison.parts.front() != Part::kModel ||
      (has_slots && comparison.parts.back() != Part::kOptimizer))
    throw damaged("--verify: the output reads back without its weights or its optimizer");
}

/// The options that a user would need to read the output.
ReadOptions reading_of_output(const Checkpoint& source, const ConvertOptions& options,
                              Format format) {
  ReadOptions reading = read_options(
      {.rules = options.source.rules},
      {.optimizer = source.optimizer ? PartsToRead::Need::kYes : PartsToRead::Need::kNo});
  reading.rules.tensor_ranks.reset();  // That is the source's number.
  if (source.optimizer && source.optimizer->has_names)
    reading.parts.order = PartsToRead::Order::kModelIfItFits;
  if (!source.model_ranks.empty()) reading.parts.kept_degrees.emplace();
  if (format == Format::kDcp && !options.source.key.empty())
    reading.parts.key = dotted(source.origin.weights_key);
  return reading;
}

}  // namespace

OutputCheck check_weight_files(std::function<std::vector<NamedTensor>()> open_source,
                               const Plan& plan) {
  return [open_source = std::move(open_source), &plan](const fs::path& folder,
                                                       const ScanSettings& settings) {
    // The last file is the index, if there are shards.
    const fs::path whole = folder / plan.outputs.back().name;
    require_sound(verify(locate(whole, {}), {.parts = {.key = "."}}, /*is_quick=*/true, settings));
    std::vector<NamedTensor> found;
    for (const Output& output : plan.outputs) {
      if (!output.holds_weights) continue;
      for (const Leaf& leaf : read_state_file(folder / output.name).leaves) {
        if (leaf.tensor() != nullptr) found.push_back({dotted(leaf.path), *leaf.tensor()});
      }
    }
    require_equal(diff_tensors(open_source(), found, settings));
  };
}

OutputCheck check_checkpoint(std::function<Checkpoint()> open_source, const ConvertOptions& options,
                             Format format) {
  return [open_source = std::move(open_source), &options, format](const fs::path& folder,
                                                                  const ScanSettings& settings) {
    Checkpoint source = open_source();
    SourceOptions choice;
    if (format == Format::kFsdp || format == Format::kFsdpFull)
      choice.model_index = source.origin.model_index;
    const Located located = locate(folder, choice);
    const ReadOptions reading = reading_of_output(source, options, format);
    require_sound(verify(located, reading, /*is_quick=*/true, settings));
    Checkpoint output = read_checked(located, reading);
    restore_tied_head(output);

    DiffOptions comparing{.selection = {.keep_wrappers = true}, .vocab_size = options.vocab_size};
    if (!source.optimizer) comparing.part = Part::kModel;
    if (output.model_ranks.size() != source.model_ranks.size())
      throw damaged("--verify: the output reads back with other model-parallel ranks");
    for (size_t rank = 0; rank < source.model_ranks.size(); ++rank)
      require_same_model(source.model_ranks[rank], output.model_ranks[rank], comparing, settings);
    if (source.model_ranks.empty())
      require_same_model(std::move(source), std::move(output), comparing, settings);
  };
}

}  // namespace reshard
