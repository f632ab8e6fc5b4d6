#include "formats/driver.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "containers/json.h"
#include "storage/input_file.h"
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
      outputs.push_back(carried_copy_of(checkpoint, file));
    }
  }
  add_dependents(checkpoint, outputs);
  for (const Output& output : outputs) known.push_back(output.original);
  result.notes.list("cannot carry what belongs to the old ranks, such as their RNG state",
                    per_rank);
  result.notes.list("left out as asked", training_state);
  result.notes.list("left behind, as they are not known to belong to a checkpoint",
                    names_left_behind(checkpoint, known));
}

bool is_pointer_name(std::string_view name) {
  return is_one_of(name, {kTrackerName, kLatestTrainStateName, "latest", "latest_universal"});
}

void follow_pointer(const Folder& folder, std::string_view name, Candidate& candidate) {
  const Location above = parent_of(folder.path);
  if (!is_file(above / name)) return;
  candidate.pointer = above / name;
  candidate.home = above;
}

Location pointed_at(const Location& pointer) {
  constexpr int64_t kLargestFile = 4096;
  const std::string content = decode_text(read_file(pointer, kLargestFile));
  const std::string_view text = trimmed(content);
  if (text.empty()) throw damaged("{}: it is empty, but should name a checkpoint", pointer);
  Location plain = path_inside(pointer.parent_path(), text, pointer.string());
  // Megatron pads the number, and GLM's trainer does not.
  const std::optional<int64_t> iteration = parse_count(text);
  if (pointer.filename() != kTrackerName || !iteration) return plain;
  const Location padded = pointer.parent_path() / formatted("iter_{:07}", *iteration);
  return is_folder(plain) && !is_folder(padded) ? plain : padded;
}

}  // namespace reshard
