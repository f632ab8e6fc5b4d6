#include "jobs/locate/locate.h"

#include <algorithm>
#include <deque>
#include <set>
#include <unordered_set>

#include "base/text.h"
#include "formats/lone_file.h"
#include "formats/pointer.h"
#include "formats/registry.h"
#include "formats/side_files.h"
#include "jobs/check/damage.h"
#include "jobs/locate/choose.h"
#include "state/ungathered.h"
#include "storage/input_file.h"
#include "storage/staging.h"

namespace reshard {
namespace {

using Priority = Candidate::Priority;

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
      has_training = has_training || candidate.priority == Priority::kTraining;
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

Located located_at(Found found, const fs::path& given) {
  Located located{.candidate = std::move(found.candidate), .folder = found.folder};
  // What lies beside a lone file need have nothing to do with it.
  if (located.candidate.priority != Priority::kLooseFile || is_folder(given)) {
    located.side_files = side_files_in(found.folder);
    const Folder folder = try_listing(found.folder).value_or(Folder());
    for (const std::string& name : unclaimed_in(folder)) {
      if (is_folder(folder / name)) located.side_folders.push_back(folder / name);
    }
  }
  if (const fs::path& home = located.candidate.home; !home.empty()) {
    const Checkpoint inner{.side_files = located.side_files};
    for (fs::path& file : side_files_in(home)) {
      if (!inner.side_file(file.filename().string())) located.side_files.push_back(std::move(file));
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
  for (const fs::path& file : previous.side_files) {
    const bool is_of_each_step =
        kind_of_side_file(file) == SideFile::kTrainingState || file.filename() == "meta.pt";
    if (is_of_each_step && !beside.side_file(file.filename().native()))
      missing.push_back(file.filename());
  }
  if (missing.empty()) return;
  throw damaged(
      "{}: it is the newest step, but only half written: unlike the step before, it lacks:",
      newest.folder.string())
      .with_details(std::move(missing))
      .with_hint(formatted("give the path of the step that you want, such as {}",
                           shell_quoted(previous.folder.native())));
}

/// Reads with the reader that can obey the options.
Checkpoint read_candidate(const Candidate& candidate, const ReadOptions& options) {
  const std::string where = candidate.path.string();
  if (!options.shapes.empty() && candidate.format != "fsdp-ranks")
    throw usage_error("{}: --shapes applies only to the flat buffers of FSDP's LOCAL_STATE_DICT",
                      where);
  const std::string& key = options.parts.key;
  if (key.empty() || candidate.takes_key) return candidate.read(options);
  const fs::path file = candidate.read({.rules = options.rules}).origin.tree_file;
  if (file.empty()) {
    throw usage_error("{}: --key cannot pick '{}', since its weights are joined from several files",
                      where, key)
        .with_hint("to take a subtree of one file, give a copy of that file under another name");
  }
  return lone_file(file).read(options);
}

/// No output may replace any part of a checkpoint, not even one that its job does not read.
void list_unread_files(const Located& located, Origin& origin) {
  if (!origin.pointer.empty()) origin.unread_files.push_back(origin.pointer);
  std::vector<Candidate> parts{located.candidate};
  if (located.candidate.priority == Priority::kTraining) {
    std::ranges::copy_if(detect_all(Folder::list(located.folder)), std::back_inserter(parts),
                         [&](const Candidate& other) {
                           return other.priority == Priority::kTraining &&
                                  other.members != located.candidate.members;
                         });
  }
  for (const Candidate& part : parts) {
    for (const std::string& name : own_files(part, located.folder))
      origin.unread_files.push_back(located.folder / name);
  }
}

}  // namespace

std::vector<fs::path> side_files_in(const fs::path& path) {
  std::vector<fs::path> files;
  const std::optional<Folder> folder = try_listing(path);
  if (!folder) return files;
  for (const std::string& name : unclaimed_in(*folder)) {
    if (is_file(*folder / name)) files.push_back(*folder / name);
  }
  // verl keeps the config, the tokenizer and the adapter's config one level down.
  if (folder->has("huggingface") && !folder->has("config.json")) {
    std::ranges::move(side_files_in(*folder / "huggingface"), std::back_inserter(files));
  }
  // Megatron keeps its tokenizer one level down too.
  if (folder->has("tokenizer") && folder->has("train_state.pt"))
    std::ranges::move(side_files_in(*folder / "tokenizer"), std::back_inserter(files));
  if (const fs::path config = *folder / "lora_adapter" / "adapter_config.json";
      !folder->has("adapter_config.json") && is_file(config))
    files.push_back(config);
  return files;
}

fs::path lasting_path(const fs::path& path) {
  refuse_url(path);
  return path.empty() ? path : fs::absolute(path);
}

Located locate(const fs::path& path, const SourceOptions& choice) {
  if (path.empty()) throw usage_error("the checkpoint's path is empty");
  refuse_url(path);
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
  if (chosen.previous) require_all_parts(located, located_at(std::move(*chosen.previous), given));
  if (!chosen.passed_over.empty())
    located.notes.emplace_back("left out other weights here (--tag picks them)",
                               std::move(chosen.passed_over));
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
                                file.filename() == "metadata.json";
                       });
  return {files.begin(), files.end()};
}

std::optional<Error> unfinished_commit_in(const Located& located) {
  if (located.candidate.priority == Priority::kLooseFile) return std::nullopt;
  const std::optional<Error> unfinished = Staging::unfinished_commit_in(located.folder);
  return unfinished ? unfinished : Staging::unfinished_commit_in(located.candidate.home);
}

ReadOptions read_options(const SourceOptions& options, PartsToRead wanted) {
  wanted.key = options.key;
  if (options.optimizer_order == OptimizerOrder::kModel) wanted.order = PartsToRead::Order::kModel;
  return {std::move(wanted), options.shapes,
          options.rules.empty() ? RulesFile() : read_rules_file(options.rules),
          options.source_ranks};
}

Checkpoint read_located(const Located& located, const ReadOptions& options) {
  Checkpoint checkpoint = reading(located.candidate.path.string(),
                                  [&] { return read_candidate(located.candidate, options); });
  if (checkpoint.rules.empty()) checkpoint.rules = options.rules.rules;
  checkpoint.origin.model_index = located.candidate.model_index;
  Origin& origin = checkpoint.origin;
  if (origin.format.empty()) origin.format = located.candidate.format;
  if (origin.detail.empty()) origin.detail = located.candidate.detail;
  origin.path = located.candidate.path;
  origin.home = located.candidate.home;
  origin.pointer = located.candidate.pointer;
  list_unread_files(located, origin);
  checkpoint.side_files = located.side_files;
  checkpoint.side_folders = located.side_folders;
  refuse_ungathered_weights(checkpoint);
  checkpoint.notes.insert(checkpoint.notes.begin(), located.notes.begin(), located.notes.end());
  return checkpoint;
}

Checkpoint read_checked(const Located& located, const ReadOptions& options) {
  if (const std::optional<Error> unfinished = unfinished_commit_in(located))
    throw Error(*unfinished);
  Checkpoint checkpoint = read_located(located, options);
  require_undamaged(checkpoint, options.source_ranks);
  return checkpoint;
}

Checkpoint open_checkpoint(const fs::path& path, const SourceOptions& options, PartsToRead wanted) {
  const Located located = locate(path, options);
  return read_checked(located, read_options(options, std::move(wanted)));
}

}  // namespace reshard
