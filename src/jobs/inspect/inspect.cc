#include "jobs/inspect/inspect.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "containers/stored_files.h"
#include "jobs/check/damage.h"
#include "models/rules/builtin.h"
#include "state/tied_head.h"
#include "state/training_step.h"

namespace reshard {
namespace {

void add(Inspection::Amount& amount, const Tensor& tensor, bool is_tied) {
  ++amount.tensors;
  if (is_tied) return;
  amount.elements = checked_add(amount.elements, tensor.numel());
  amount.size_bytes = checked_add(amount.size_bytes, tensor.size_bytes());
}

Inspection::Part summarize(std::string name, std::vector<NamedTensor> tensors, bool with_map) {
  Inspection::Part part{.name = std::move(name)};
  if (with_map) part.map = RankMap::of(tensors);
  std::unordered_map<const void*, std::string> first_names;
  for (NamedTensor& named : tensors) {
    const auto [first, is_new] = first_names.emplace(named.tensor.identity(), named.name);
    add(part.total, named.tensor, !is_new);
    add(part.by_dtype[named.tensor.dtype()], named.tensor, !is_new);
    part.tensors.push_back({std::move(named), is_new ? "" : first->second});
  }
  return part;
}

void note_unreadable(const Inspection::Part& part, std::vector<Note>& notes) {
  const auto is_unreadable = [](const Inspection::Listed& one) {
    return one.named.tensor.problem() != nullptr;
  };
  const auto first = std::ranges::find_if(part.tensors, is_unreadable);
  if (first == part.tensors.end()) return;
  const Error& problem = *first->named.tensor.problem();
  notes.emplace_back(formatted("{} of the {} tensors cannot be merged as they are. {}{}{}",
                               std::ranges::count_if(part.tensors, is_unreadable), part.name,
                               problem.message(), problem.hint().empty() ? "" : "; ",
                               problem.hint()));
}

/// The optimizer's files are often deleted to save room, in whole or in part.
Checkpoint read_all_that_opens(const Located& located, const SourceOptions& options) {
  try {
    return read_located(located, read_options(options, {.optimizer = PartsToRead::Need::kIfClear}));
  } catch (const Error& error) {
    Checkpoint model = read_located(located, read_options(options, {}));
    model.notes.push_back(Note::of(error.with_hint(""), "the optimizer cannot be read: "));
    return model;
  }
}

/// Other jobs refuse a damaged checkpoint. This one describes it, and says what is wrong.
void note_damage(const Located& located, const Checkpoint& source, const SourceOptions& options,
                 std::vector<Note>& notes) {
  std::vector<Error> errors = find_damage(source, options.source_ranks);
  if (const std::optional<Error> unfinished = unfinished_commit_in(located))
    errors.push_back(*unfinished);
  for (const Error& error : errors) notes.push_back(Note::of(error));
}

void add_unknown_globals(const Located& located, Inspection& inspection) {
  std::vector<fs::path> files = files_of(located);
  std::erase_if(files, [](const fs::path& file) { return file.extension() == ".json"; });
  std::vector<std::string> unread;
  for (const StoredFile& file : read_stored_files(files, /*with_items=*/false)) {
    for (const std::string& global : file.globals) {
      if (!is_usual_global(global)) inspection.unknown_globals.emplace(global, file.path);
    }
    if (!file.problems.empty()) unread.push_back(file.path);
  }
  if (!unread.empty()) {
    inspection.notes.emplace_back("could not list all globals (`reshard verify` says why) in",
                                  unread);
  }
}

}  // namespace

std::string inspect_rules(const fs::path& checkpoint, const SourceOptions& options) {
  const Checkpoint source = read_located(locate(checkpoint, options), read_options(options, {}));
  std::vector<std::string> names;
  for (const NamedTensor& weight : source.weights()) names.push_back(weight.name);
  return rules_file_for(
      reading(source.origin.path.string(), [&] { return rules_for(source, source.parameters); }),
      names, options.rules.empty() ? std::nullopt : read_rules_file(options.rules).tensor_ranks);
}

Inspection inspect(const fs::path& checkpoint, const SourceOptions& options, bool with_map) {
  const Located located = locate(checkpoint, options);
  Checkpoint source = read_all_that_opens(located, options);
  restore_tied_head(source);
  Inspection result{.origin = source.origin,
                    .step = training_step(source),
                    .extra_keys = top_keys(source.extras),
                    .side_files = source.side_files,
                    .notes = source.notes};
  reading(source.origin.path.string(), [&] {
    result.parts = {summarize("model", source.weights(), with_map),
                    summarize("master", source.master_weights(), with_map),
                    summarize("optimizer", source.optimizer_state(), with_map)};
  });
  result.parameters = result.parts[0].total.elements - numel_of_repeated_head(source);
  result.notes.insert(result.notes.end(), source.warnings.begin(), source.warnings.end());
  std::erase_if(result.parts, [](const Inspection::Part& part) { return part.tensors.empty(); });
  for (const Inspection::Part& part : result.parts) note_unreadable(part, result.notes);
  note_damage(located, source, options, result.notes);
  add_unknown_globals(located, result);
  return result;
}

}  // namespace reshard
