#include "jobs/inspect/inspect.h"

#include <algorithm>
#include <unordered_map>

#include "containers/stored_files.h"
#include "jobs/check/damage.h"
#include "jobs/locate/read.h"
#include "models/megatron/fsdp.h"
#include "models/rules/builtin.h"
#include "models/transformers/live_model.h"
#include "state/adapter.h"
#include "state/tied_head.h"
#include "state/training_step.h"
#include "transforms/common_form.h"
#include "transforms/translate.h"

namespace reshard {
namespace {

void add(Inspection::Amount& amount, const Tensor& tensor, bool is_tied) {
  ++amount.tensors;
  if (is_tied) return;
  amount.elements = checked_add(amount.elements, tensor.numel());
  amount.size_bytes = checked_add(amount.size_bytes, tensor.size_bytes());
}

Inspection::PartSummary summarize(Part part, std::span<const NamedTensor> tensors) {
  Inspection::PartSummary summary{.part = part};
  std::unordered_map<const void*, std::string> first_names;
  for (const auto& [name, tensor] : tensors) {
    const auto [first, is_new] = first_names.emplace(tensor.identity(), name);
    add(summary.total, tensor, !is_new);
    add(summary.by_dtype[tensor.dtype()], tensor, !is_new);
    summary.tensors.push_back(
        {{name, tensor.dtype(), tensor.shape()}, tensor.size_bytes(), is_new ? "" : first->second});
    if (const Error* problem = tensor.problem()) summary.tensors.back().problem = *problem;
  }
  return summary;
}

void note_unreadable(const Inspection::PartSummary& summary, Notes& notes) {
  const auto is_unreadable = [](const Inspection::ListedTensor& one) {
    return one.problem.has_value();
  };
  const auto first = std::ranges::find_if(summary.tensors, is_unreadable);
  if (first == summary.tensors.end()) return;
  notes.add(note_of(
      *first->problem,
      formatted("{} of the {} tensors cannot be merged as they are. ",
                std::ranges::count_if(summary.tensors, is_unreadable), name_of(summary.part))));
}

/// The optimizer's files are often deleted to save room, in whole or in part.
Checkpoint read_all_that_opens(const Located& located, const SourceOptions& options) {
  try {
    return read_located(located, read_options(located.folder.context(), options,
                                              {.optimizer = PartsToRead::Need::kIfClear}));
  } catch (const Error& error) {
    Checkpoint model = read_located(located, read_options(located.folder.context(), options, {}));
    model.notes.add(note_of(error.with_hint(""), "the optimizer cannot be read: "));
    return model;
  }
}

void add_unknown_globals(const Located& located, Inspection& inspection, Notes& notes) {
  std::vector<Location> files = files_of(located);
  std::erase_if(files, [](const Location& file) { return file.extension() == ".json"; });
  std::vector<std::string> unread;
  for (const StoredFile& file : read_stored_files(files, /*with_items=*/false)) {
    for (const std::string& global : file.globals) {
      if (!is_usual_global(global)) inspection.unknown_globals.emplace(global, file.path.string());
    }
    if (!file.problems.empty()) unread.push_back(file.path.string());
  }
  notes.list("could not list all globals (`reshard verify` says why) in", unread);
}

/// The names of Megatron and Meta show their class only once they are translated.
void add_architecture(Checkpoint source, Inspection& inspection) {
  if (is_adapter(source.weights())) {
    inspection.architecture = "PeftModel";
    inspection.is_described =
        source.side_file("adapter_config.json") || source.side_file("lora_train_meta.json");
    return;
  }
  try {
    std::erase_if(source.parameters, [](const Parameter& one) { return !one.weight; });
    reading(inspection.path, [&] { undo_megatron_fsdp(source); });
    if (has_foreign_names(source) && !source.side_file("config.json"))
      reading(inspection.path, [&] { translate_for_transformers(source, {}); });
    const Settings config = transformers::config_of(source);
    const auto live = transformers::live_model_of(source, config);
    inspection.is_described = !config.document().root.is_none();
    inspection.architecture = transformers::stated_class(config);
    if (live && live->is_certain && !live->is_of_own_class)
      inspection.architecture = live->model.facts().name;
    for (const char* key : {"_class_name", "architecture", "model_type"}) {
      if (inspection.architecture.empty()) inspection.architecture = config.text(key);
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCancelled) throw;  // Any other is for an export to report.
  }
}

}  // namespace

std::string inspect_rules(const Location& checkpoint, const SourceOptions& options) {
  const ReadOptions with = read_options(checkpoint.context(), options, {});
  const Checkpoint source = read_located(locate(checkpoint, options), with);
  const auto names = mapped(source.weights(), &NamedTensor::name);
  return rules_file_for(
      reading(source.origin.path, [&] { return rules_for(source, source.parameters); }), names,
      with.rules.tensor_ranks);
}

Inspection inspect(const Location& checkpoint, const InspectOptions& options) {
  const Located located = locate(checkpoint, options.source);
  Checkpoint source = read_all_that_opens(located, options.source);
  restore_tied_head(source);
  const Origin& origin = source.origin;
  Inspection result{.path = origin.path.string(),
                    .format = std::string(origin.format.name),
                    .detail = origin.detail,
                    .ranks = origin.ranks,
                    .degrees = origin.degrees,
                    .step = training_step(source),
                    .extra_keys = top_keys(source.extras),
                    .files = mapped(origin.files, &Location::string),
                    .side_files = mapped(source.side_files, &Location::string)};
  for (const Part part : kAllParts) {
    const std::vector<NamedTensor> tensors = tensors_of(source, part);
    if (tensors.empty()) continue;
    Inspection::PartSummary& summary = result.parts.emplace_back();
    reading(origin.path, [&] {
      summary = summarize(part, tensors);
      if (options.with_map) summary.map = rank_map_of(tensors, checkpoint.context());
    });
    if (part == Part::kModel)
      result.parameters = summary.total.elements - numel_of_repeated_head(source);
    note_unreadable(summary, source.notes);
  }
  // Other jobs refuse a damaged checkpoint. This one describes it, and says what is wrong.
  for (const Error& error : find_damage(source, options.source.source_ranks))
    source.notes.add(note_of(error));
  if (const auto unfinished = unfinished_commit_in(located)) source.notes.add(note_of(*unfinished));
  add_architecture(source, result);
  add_unknown_globals(located, result, source.notes);
  // Nothing is written, so nothing is a reason for a warning.
  for (const Note& note : source.notes)
    result.notes.emplace_back(note).level = std::min(note.level, Note::Level::kNormal);
  if (options.with_digests) result.digests = digest(checkpoint, options.source);
  if (options.with_rules) result.rules = inspect_rules(checkpoint, options.source);
  checkpoint.context().throw_if_cancelled();
  return result;
}

}  // namespace reshard
