// The files beside the tensors, and which of them a writer carries along. Only files of known names
// are ever copied, since an output may be shared, and a run folder may hold tokens or data.
#pragma once

#include "core/checkpoint.h"
#include "core/plan.h"

namespace reshard {

enum class SideFile : uint8_t {
  kConfig,  ///< config.json, which a writer may have to edit.
  kAdapterConfig,
  kModelSettings,  ///< What transformers reads beside config.json, such as the generation config.
  kVocabulary,
  kTokenizerSettings,
  kChatTemplate,
  kProcessor,
  kModules,      ///< What makes a model one of sentence-transformers.
  kOfFramework,  ///< What Lightning, verl, Meta's code or ModelScope needs to load the weights.
  kTrainingState,
  kPerRank,  ///< RNG state and the like, which another set of ranks cannot use.
  kUnknown,
};

SideFile kind_of_side_file(const std::string& name);
bool is_of_tokenizer(const std::string& name);
/// Whether `name` is one that `merge` gives to a file of optimizer state.
bool is_merged_optimizer_name(std::string_view name);

Output copy_of(const Location& file);
/// An output that is an edited version of `file`. It has the same name, and `text` as its contents.
Output edited_copy_of(const Location& file, std::string text);
/// A copy of one of the side files, with any changes that a transform has made to it.
Output carried_copy_of(const Checkpoint& checkpoint, const Location& file);

/// The names of the side files and folders that an output does not carry. `used` are the files that
/// it does carry, and a folder that holds one of those counts as carried.
std::vector<std::string> names_left_behind(const Checkpoint& checkpoint,
                                           std::span<const Location> used);

/// Adds the base's files to the run's side files, for each kind of which the run has none. The
/// run's own config and tokenizer describe what was trained, so they win.
void fill_side_files(Checkpoint& run, const Checkpoint& base);

/// The Python files among `available` that `side_files` name, and the files that those import.
std::vector<Location> code_named_by(std::span<const Location> side_files,
                                    std::span<const Location> available);

/// Adds to `outputs` a copy of each file that a side file among them names: a model's own code,
/// the modules of sentence-transformers, and further chat templates.
void add_dependents(const Checkpoint& checkpoint, std::vector<Output>& outputs);

}  // namespace reshard
