#include "jobs/check_output.h"

#include <algorithm>
#include <unordered_set>

#include "containers/state_file.h"
#include "core/text.h"
#include "jobs/common_form.h"
#include "jobs/diff.h"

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

/// ZeRO keeps all of its state in float32.
void widen_optimizer(Checkpoint& source) {
  for (Parameter& parameter : source.parameters) {
    if (parameter.master) parameter.master = parameter.master->cast(DType::kFloat32);
    for (auto& [slot, tensor] : parameter.slots) {
      if (slot != "step" && is_floating(tensor.dtype())) tensor = tensor.cast(DType::kFloat32);
    }
  }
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

void require_same_model(Checkpoint source, Checkpoint output, bool with_optimizer,
                        const ScanSettings& settings) {
  if (output.origin.format == "deepspeed") ignore_new_slots(source, output);
  DiffOptions options{.selection = {.keep_wrappers = true}};
  if (!with_optimizer) options.part = Part::kModel;
  const bool has_slots = with_optimizer && !source.optimizer_state().empty();
  const Comparison comparison =
      diff_models({std::move(source), std::move(output)}, options, settings);
  require_equal(comparison);
  if (comparison.parts.front() != Part::kModel ||
      (has_slots && comparison.parts.back() != Part::kOptimizer))
    throw damaged("--verify: the output reads back without its weights or its optimizer");
}

}  // namespace

OutputCheck check_against(std::vector<NamedTensor> tensors, const Plan& plan) {
  std::vector<std::string> files;
  for (const Output& output : plan.outputs) {
    if (output.holds_weights) files.push_back(output.name);
  }
  return [tensors = std::move(tensors), files = std::move(files)](const fs::path& folder,
                                                                  const ScanSettings& settings) {
    std::vector<NamedTensor> found;
    for (const std::string& name : files) {
      for (const Leaf& leaf : read_state_file(folder / name).leaves) {
        if (leaf.tensor() != nullptr) found.push_back({dotted(leaf.path), *leaf.tensor()});
      }
    }
    require_equal(diff_tensors(tensors, found, settings));
  };
}

OutputCheck check_against(Checkpoint source, const ConvertOptions& options, Format format) {
  if (options.vocab_size) trim_vocabulary(source, *options.vocab_size);
  if (format == Format::kDeepSpeed) widen_optimizer(source);
  const bool with_optimizer = source.optimizer.has_value();
  ReadOptions reading{
      .wanted = {.optimizer = with_optimizer ? Wanted::Need::kYes : Wanted::Need::kNo},
      .rules = {.rules = source.rules}};
  if (!source.model_ranks.empty()) reading.wanted.kept_degrees.emplace();
  if (format == Format::kModelScope)
    reading.rules.tensor_ranks = options.parallel.tp.value_or(
        source.origin.format == "modelscope" ? source.origin.ranks : 1);
  const bool has_index = format == Format::kFsdp || format == Format::kFsdpFull;
  SourceOptions choice;
  if (has_index) choice.model_index = source.origin.model_index;
  if (format == Format::kDcp && !options.source.key.empty())
    reading.wanted.key = dotted(source.origin.weights_key);

  return [=, source = std::move(source)](const fs::path& folder, const ScanSettings& settings) {
    Checkpoint output = read_located(locate(folder, choice), reading);
    if (output.model_ranks.size() != source.model_ranks.size())
      throw damaged("--verify: the output reads back with other model-parallel ranks");
    for (size_t rank = 0; rank < source.model_ranks.size(); ++rank)
      require_same_model(source.model_ranks[rank], output.model_ranks[rank], with_optimizer,
                         settings);
    if (source.model_ranks.empty())
      require_same_model(source, std::move(output), with_optimizer, settings);
  };
}

}  // namespace reshard
