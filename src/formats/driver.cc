#include "formats/driver.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "transforms/side_dependents.h"
#include "transforms/side_files.h"

namespace reshard {

std::vector<std::string> own_files(const Candidate& candidate, const Location& folder) {
  std::set<std::string> names(candidate.members.begin(), candidate.members.end());
  names.insert(candidate.companions.begin(), candidate.companions.end());
  std::vector<std::string> files;
  for (const std::string& name : names) {
    if (!is_folder(folder / name)) {
      files.push_back(name);
      continue;
    }
    for (const Path inner : files_below(folder / name)) {
      const auto matches = [&](const std::string& glob) {
        return matches_glob(glob, inner.filename());
      };
      if (std::ranges::any_of(candidate.inner_files, matches)) files.push_back(name / inner);
    }
  }
  return files;
}

void carry_side_files(const Checkpoint& checkpoint, const WriteOptions& options,
                      WritePlan& result) {
  std::vector<Output>& outputs = result.plan.outputs;
  std::vector<std::string> per_rank;
  std::vector<std::string> training_state;
  std::vector<Location> known;
  for (const Location& file : checkpoint.side_files) {
    using enum SideFile;
    const SideFile kind = kind_of_side_file(file.filename());
    if (kind == kUnknown) continue;
    known.push_back(file);
    if (kind == kPerRank) {
      per_rank.push_back(file.filename());
    } else if (kind == kTrainingState && !options.with_training_state) {
      training_state.push_back(file.filename());
    } else if (std::ranges::count(outputs, file.filename(), &Output::name) == 0) {
      outputs.push_back(copy_of(file));
    }
  }
  add_dependents(checkpoint, outputs);
  for (const Output& output : outputs) known.push_back(output.original);
  if (!per_rank.empty())
    result.notes.add("cannot carry what belongs to the old ranks, such as their RNG state",
                     per_rank);
  if (!training_state.empty()) result.notes.add("left out as asked", training_state);
  if (const std::vector<std::string> names = names_left_behind(checkpoint, known); !names.empty())
    result.notes.add("left behind, as they are not known to belong to a checkpoint", names);
}

}  // namespace reshard
