#include "jobs/locate/locate.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "formats/driver.h"
#include "formats/registry.h"
#include "jobs/locate/choose.h"
#include "jobs/locate/several_folders.h"
#include "storage/staging.h"
#include "storage/unfinished_mark.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

using Priority = Candidate::Priority;

/// Enough for run/global_step_N/actor, and for a repository in the Hugging Face cache.
constexpr int kDeepestSearch = 3;
constexpr size_t kMostFolders = 20000;

std::optional<Folder> try_listing(const Location& path) {
  try {
    return Folder::list(path);
  } catch (const Error&) {
    return std::nullopt;  // A folder that the user did not name may well be closed to them.
  }
}

void require_file(const Location& path) {
  try {
    stamp_of(path);
  } catch (const Error& error) {
    if (!looks_like_model_id(path.string()) || is_present(path.parent_path())) throw;
    throw error.with_hint(formatted("for a model on the Hugging Face Hub, give hf://{}", path));
  }
}

/// The checkpoint that `path` is a part of, as an inner folder or one of several files.
std::optional<Found> find_around(const Location& path) {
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

std::vector<Found> find_below(const Location& root) {
  std::vector<Found> all;
  std::deque<std::pair<Folder, int>> queue{{Folder::list(root), 0}};
  for (size_t visited = 0; !queue.empty(); queue.pop_front()) {
    const auto& [folder, depth] = queue.front();
    bool has_training = false;
    for (Candidate& candidate : detect_all(folder)) {
      has_training = has_training || candidate.priority == Priority::kTraining;
      all.push_back({std::move(candidate), folder.path, depth});
    }
    if (has_training || depth == kDeepestSearch) continue;
    for (const std::string& name : folder.names) {
      if (!is_folder(folder / name)) continue;
      if (++visited > kMostFolders) {
        throw usage_error("{}: it has too many folders to search", root)
            .with_hint("give the checkpoint's own folder");
      }
      if (std::optional<Folder> below = try_listing(folder / name)) {
        queue.emplace_back(std::move(*below), depth + 1);
      }
    }
  }
  return all;
}

void add_files_at(const Location& path, int depth, std::set<Location>& files) {
  if (!is_folder(path)) {
    if (is_present(path)) files.insert(path);
  } else if (depth > 0) {
    const Folder folder = Folder::list(path);
    for (const std::string& name : folder.names) add_files_at(folder / name, depth - 1, files);
  }
}

/// The names in a folder that no checkpoint claims.
std::vector<std::string> unclaimed_in(const Folder& folder) {
  std::unordered_set<std::string> claimed;
  for (const Candidate& candidate : detect_all(folder)) {
    claimed.insert(candidate.members.begin(), candidate.members.end());
    claimed.insert(candidate.companions.begin(), candidate.companions.end());
  }
  std::vector<std::string> names = folder.names;
  std::erase_if(names, [&](const std::string& name) {
    return claimed.contains(name) || is_pointer_name(name);
  });
  return names;
}

Located located_at(Found found, const Location& given) {
  Located located{.candidate = std::move(found.candidate), .folder = found.folder};
  // What lies beside a lone file need have nothing to do with it.
  if (located.candidate.priority != Priority::kLooseFile || is_folder(given)) {
    located.side_files = side_files_in(found.folder);
    const Folder folder = try_listing(found.folder).value_or(Folder());
    for (const std::string& name : unclaimed_in(folder)) {
      if (is_folder(folder / name)) located.side_folders.push_back(folder / name);
    }
  }
  if (const Location& home = located.candidate.home; !home.empty()) {
    const Checkpoint inner{.side_files = located.side_files};
    for (Location& file : side_files_in(home)) {
      if (!inner.side_file(file.filename())) located.side_files.push_back(std::move(file));
    }
  }
  return located;
}

/// A run saves the same parts at each step, one after another. So a newest step that lacks some of
/// them is still being written, or its job was killed.
void require_all_parts(const Located& newest, const Located& previous) {
  std::vector<std::string> missing;
  if (newest.candidate.companions.empty() && !previous.candidate.companions.empty())
    missing.push_back(previous.candidate.companions[0]);
  const Checkpoint beside{.side_files = newest.side_files};
  for (const Location& file : previous.side_files) {
    const bool is_of_each_step = kind_of_side_file(file.filename()) == SideFile::kTrainingState ||
                                 file.filename() == "meta.pt";
    if (is_of_each_step && !beside.side_file(file.filename())) missing.push_back(file.filename());
  }
  if (missing.empty()) return;
  throw damaged(
      "{}: it is the newest step, but only half written: unlike the step before, it lacks:",
      newest.folder)
      .with_details(missing)
      .with_hint(formatted("give the path of the step that you want, such as {}",
                           shell_quoted(previous.folder.string())));
}

}  // namespace

std::vector<Location> side_files_in(const Location& path) {
  std::vector<Location> files;
  const std::optional<Folder> folder = try_listing(path);
  if (!folder) return files;
  for (const std::string& name : unclaimed_in(*folder)) {
    if (is_file(*folder / name)) files.push_back(*folder / name);
  }
  // verl keeps the config, the tokenizer and the adapter's config one level down.
  if (folder->has("huggingface") && !folder->has("config.json")) {
    append(files, side_files_in(*folder / "huggingface"));
  }
  // Megatron keeps its tokenizer one level down too.
  if (folder->has("tokenizer") && folder->has("train_state.pt"))
    append(files, side_files_in(*folder / "tokenizer"));
  if (const Location config = *folder / "lora_adapter" / "adapter_config.json";
      !folder->has("adapter_config.json") && is_file(config))
    files.push_back(config);
  return files;
}

Located locate(const Location& path, const SourceOptions& choice) {
  if (path.empty()) throw usage_error("the checkpoint's path is empty");
  const Location first =
      path.path().has_filename() || !path.path().has_relative_path() ? path : path.parent_path();
  const Location given = with_folders(first, choice.with_folders);
  if (!is_folder(given)) require_file(given);

  std::optional<Found> part = find_around(given);
  if (!part && !is_folder(given)) part = Found{lone_file(given), parent_of(given)};
  if (part) {
    if (!choice.tag.empty() ||
        choice.model_index.value_or(part->candidate.model_index) != part->candidate.model_index) {
      throw usage_error("{}: it is one checkpoint, so {} and {} have nothing to pick", given,
                        option::kTag, option::kModelIndex)
          .with_hint("give the folder that holds the checkpoints");
    }
    return located_at(std::move(*part), given);
  }

  Chosen chosen = choose(given, find_below(given), choice);
  Located located = located_at(std::move(chosen.found), given);
  require_one_step(first, choice.with_folders,
                   located.folder.path().lexically_relative(given.path()));
  if (chosen.previous) require_all_parts(located, located_at(std::move(*chosen.previous), given));
  located.notes.list(message("left out other weights here ({} picks them)", option::kTag),
                     std::move(chosen.passed_over));
  return located;
}

std::vector<Location> files_of(const Located& located) {
  std::set<Location> files;
  const Folder folder{located.folder};
  for (const auto* names : {&located.candidate.members, &located.candidate.companions}) {
    for (const std::string& name : *names) add_files_at(folder / name, kDeepestSearch, files);
  }
  std::ranges::copy_if(located.side_files, std::inserter(files, files.end()),
                       [](const Location& file) {
                         return kind_of_side_file(file.filename()) != SideFile::kUnknown ||
                                is_one_of(file.extension(), {".pt", ".pth", ".pkl"}) ||
                                file.filename() == "metadata.json";
                       });
  return {files.begin(), files.end()};
}

std::optional<Error> unfinished_commit_in(const Located& located) {
  const std::vector<std::string>& members = located.candidate.members;
  if (auto upload = unfinished_upload_of(located.folder, {members.begin(), members.end()}))
    return upload;
  if (located.candidate.priority == Priority::kLooseFile) return std::nullopt;
  const std::optional<Error> unfinished = Staging::unfinished_commit_in(located.folder);
  return unfinished ? unfinished : Staging::unfinished_commit_in(located.candidate.home);
}

}  // namespace reshard
