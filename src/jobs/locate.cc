#include "jobs/locate.h"

#include <algorithm>
#include <deque>
#include <set>
#include <unordered_set>

#include "core/text.h"
#include "engine/input_file.h"
#include "engine/staging.h"
#include "formats/file/detect.h"
#include "formats/pointer.h"
#include "formats/registry.h"
#include "formats/side_files.h"
#include "jobs/choose.h"

namespace reshard {
namespace {

using Standing = Candidate::Standing;

/// Enough for run/global_step_N/actor, and for a repository in the Hugging Face cache.
constexpr int kDeepestSearch = 3;
constexpr size_t kMostFolders = 20000;

std::optional<Folder> try_listing(const fs::path& path) {
  try {
    return Folder::list(path);
  } catch (const Error&) {
    return std::nullopt;  // A folder that the user did not name may well be closed to them.
  }
}

/// The checkpoint that `path` is a part of, as an inner folder or one of several files.
std::optional<Found> find_around(const fs::path& path) {
  const std::optional<Folder> folder = try_listing(parent_of(path));
  if (!folder) return std::nullopt;
  for (Candidate& candidate : detect_all(*folder)) {
    const auto is_among = [&](const std::vector<std::string>& names) {
      return std::ranges::find(names, own_name(path)) != names.end();
    };
    // An optimizer that is one file or folder can be read alone.
    const bool is_its_optimizer = candidate.companions.size() > 1 && is_among(candidate.companions);
    if (!is_among(candidate.members) && !is_its_optimizer) continue;
    if (candidate.path == folder->path && !is_folder(path)) {
      if (std::optional<Found> outer = find_around(folder->path)) return outer;
    }
    return Found{std::move(candidate), folder->path};
  }
  return std::nullopt;
}

std::vector<Found> find_below(const fs::path& root) {
  std::vector<Found> all;
  std::deque<std::pair<Folder, int>> queue{{Folder::list(root), 0}};
  for (size_t visited = 0; !queue.empty(); queue.pop_front()) {
    const auto& [folder, depth] = queue.front();
    bool has_training = false;
    for (Candidate& candidate : detect_all(folder)) {
      has_training = has_training || candidate.standing == Standing::kTraining;
      all.push_back({std::move(candidate), folder.path, depth});
    }
    if (has_training || depth == kDeepestSearch) continue;
    for (const std::string& name : folder.names) {
      if (!is_folder(folder / name)) continue;
      if (++visited > kMostFolders) {
        throw usage_error("{}: it has too many folders to search", root.string())
            .with_hint("give the checkpoint's own folder");
      }
      if (std::optional<Folder> below = try_listing(folder / name)) {
        queue.emplace_back(std::move(*below), depth + 1);
      }
    }
  }
  return all;
}

void add_files_at(const fs::path& path, int depth, std::set<fs::path>& files) {
  if (!is_folder(path)) {
    if (is_present(path)) files.insert(path);
  } else if (depth > 0) {
    const Folder folder = Folder::list(path);
    for (const std::string& name : folder.names) add_files_at(folder / name, depth - 1, files);
  }
}

Located located_at(Found found, const fs::path& given) {
  Located located{.candidate = std::move(found.candidate), .folder = found.folder};
  // What lies beside a lone file need have nothing to do with it.
  if (located.candidate.standing != Standing::kLooseFile || is_folder(given)) {
    located.side_files = side_files_in(found.folder);
  }
  if (const fs::path& home = located.candidate.home; !home.empty()) {
    const Checkpoint inner{.side_files = located.side_files};
    for (fs::path& file : side_files_in(home)) {
      if (!inner.side_file(file.filename().string())) located.side_files.push_back(std::move(file));
    }
  }
  return located;
}

}  // namespace

std::vector<fs::path> side_files_in(const fs::path& path) {
  std::vector<fs::path> files;
  const std::optional<Folder> folder = try_listing(path);
  if (!folder) return files;
  std::unordered_set<std::string> claimed;
  for (const Candidate& candidate : detect_all(*folder)) {
    claimed.insert(candidate.members.begin(), candidate.members.end());
    claimed.insert(candidate.companions.begin(), candidate.companions.end());
  }
  for (const std::string& name : folder->names) {
    if (!claimed.contains(name) && !is_pointer_name(name) && is_file(*folder / name))
      files.push_back(*folder / name);
  }
  // verl keeps the config and the tokenizer one level down.
  if (folder->has("huggingface") && !folder->has("config.json")) {
    std::ranges::move(side_files_in(*folder / "huggingface"), std::back_inserter(files));
  }
  return files;
}

Located locate(const fs::path& path, const SourceOptions& choice) {
  if (path.empty()) throw usage_error("the checkpoint's path is empty");
  const fs::path given =
      path.has_filename() || !path.has_relative_path() ? path : path.parent_path();
  if (!is_folder(given)) stamp_of(given);  // Says why, if it is not a file either.

  std::optional<Found> part = find_around(given);
  if (!part && !is_folder(given)) part = Found{lone_file(given), parent_of(given)};
  if (part) {
    if (!choice.tag.empty() ||
        choice.model_index.value_or(part->candidate.model_index) != part->candidate.model_index) {
      throw usage_error("{}: it is one checkpoint, so --tag and --model-index have nothing to pick",
                        given.string())
          .with_hint("give the folder that holds the checkpoints");
    }
    return located_at(std::move(*part), given);
  }

  Chosen chosen = choose(given, find_below(given), choice);
  Located located = located_at(std::move(chosen.found), given);
  if (const std::vector<std::string>& others = chosen.passed_over; !others.empty()) {
    located.notes.push_back(
        formatted("left out other weights here (--tag picks them): {}", abridged(others)));
  }
  return located;
}

std::vector<fs::path> files_of(const Located& located) {
  std::set<fs::path> files;
  const Folder folder{located.folder};
  for (const auto* names : {&located.candidate.members, &located.candidate.companions}) {
    for (const std::string& name : *names) add_files_at(folder / name, kDeepestSearch, files);
  }
  std::ranges::copy_if(located.side_files, std::inserter(files, files.end()),
                       [](const fs::path& file) {
                         return kind_of_side_file(file) != SideFile::kUnknown ||
                                is_one_of(file.extension().string(), {".pt", ".pth", ".pkl"}) ||
                                is_one_of(file.filename().string(),
                                          {"metadata.json", "params.json", "configuration.json"});
                       });
  return {files.begin(), files.end()};
}

ReadOptions read_options(const SourceOptions& options, Wanted wanted) {
  wanted.key = options.key;
  return {std::move(wanted), options.shapes,
          options.rules.empty() ? RulesFile() : read_rules_file(options.rules)};
}

Checkpoint read_located(const Located& located, const ReadOptions& options) {
  Checkpoint checkpoint =
      reading(located.candidate.path.string(), [&] { return located.candidate.read(options); });
  if (checkpoint.rules.empty()) checkpoint.rules = options.rules.rules;
  checkpoint.origin.model_index = located.candidate.model_index;
  Origin& origin = checkpoint.origin;
  if (origin.format.empty()) origin.format = located.candidate.format;
  if (origin.detail.empty()) origin.detail = located.candidate.detail;
  origin.path = located.candidate.path;
  origin.home = located.candidate.home;
  origin.pointer = located.candidate.pointer;
  if (!origin.pointer.empty()) origin.unread_files.push_back(origin.pointer);
  for (const std::string& name : located.candidate.companions)
    origin.unread_files.push_back(located.folder / name);
  checkpoint.side_files = located.side_files;
  if (!checkpoint.side_files.empty() || located.candidate.standing == Standing::kTraining) {
    if (const std::optional<Error> unfinished = Staging::unfinished_commit_in(located.folder))
      checkpoint.warnings.push_back(unfinished->message());
  }
  checkpoint.notes.insert(checkpoint.notes.begin(), located.notes.begin(), located.notes.end());
  return checkpoint;
}

Checkpoint open_checkpoint(const fs::path& path, const SourceOptions& options, Wanted wanted) {
  const Located located = locate(path, options);
  return read_located(located, read_options(options, std::move(wanted)));
}

}  // namespace reshard
