#include "jobs/locate.h"

#include <algorithm>
#include <deque>
#include <unordered_set>

#include "core/text.h"
#include "engine/input_file.h"
#include "formats/file/detect.h"
#include "formats/registry.h"

namespace reshard {
namespace {

using Standing = Candidate::Standing;

/// Enough for run/global_step_N/actor, and for a repository in the Hugging Face cache.
constexpr int kDeepestSearch = 3;
constexpr size_t kMostFolders = 20000;

struct Found {
  Candidate candidate;
  fs::path folder;
  int depth = 0;

  /// A training checkpoint wins wherever it lies; otherwise the nearest does.
  auto rank() const {
    const bool is_training = candidate.standing == Standing::kTraining;
    return std::tuple(is_training, is_training ? 0 : -depth, candidate.standing);
  }
};

/// Links are not resolved: in the Hugging Face cache only the link has its siblings beside it.
fs::path parent_of(const fs::path& path) {
  if (path.filename() == "." || path.filename() == "..") return fs::canonical(path).parent_path();
  return path.has_parent_path() ? path.parent_path() : ".";
}

std::string own_name(const fs::path& path) {
  return (path.filename() == "." || path.filename() == ".." ? fs::canonical(path) : path)
      .filename();
}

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
    if (std::ranges::find(candidate.members, own_name(path)) == candidate.members.end()) continue;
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
  // A link such as "last" is the same checkpoint as its target.
  std::unordered_set<std::string> seen;
  std::erase_if(all, [&](const Found& found) {
    const std::string first_member = found.candidate.members.front();
    return !seen.insert(fs::weakly_canonical(found.folder) / first_member).second;
  });
  return all;
}

class Chooser {
 public:
  Chooser(fs::path root, std::vector<Found> all) : root_(std::move(root)), all_(std::move(all)) {
    for (const Found& found : all_) left_.push_back(&found);
  }

  Found choose(const SourceOptions& choice) {
    if (all_.empty()) {
      throw not_found("{}: there is no checkpoint in this folder", root_.string())
          .with_hint("give a run folder, a checkpoint folder or a weights file");
    }
    if (!choice.tag.empty() && choice.tag != "latest") keep_tagged(choice.tag);
    keep_model(choice.model_index);
    const auto best = std::ranges::max(left_, {}, &Found::rank)->rank();
    std::erase_if(left_, [&](const Found* found) { return found->rank() != best; });
    if (choice.tag == "latest") keep_highest_step();
    if (left_.size() > 1) {
      throw ambiguous("{}: it holds more than one checkpoint:", root_.string())
          .with_details(choices())
          .with_hint("pass one of these, or --tag latest for the highest step, or give its path");
    }
    return *left_[0];
  }

  std::vector<std::string> passed_over() const {
    std::vector<std::string> names;
    for (const Found& found : all_) {
      if (&found != left_[0]) names.push_back(tag_of(found));
    }
    return names;
  }

 private:
  std::string tag_of(const Found& found) const {
    return found.candidate.path.lexically_proximate(root_).string();
  }

  /// The shortest tag that picks it.
  std::string short_tag_of(const Found& found) const {
    fs::path tag;
    for (const fs::path& part : fs::path(tag_of(found))) {
      tag /= part;
      const auto picks = [&](const Found* other) { return is_tagged(*other, tag); };
      if (std::ranges::count_if(left_, picks) == 1) break;
    }
    return tag;
  }

  bool is_tagged(const Found& found, const fs::path& tag) const {
    const std::string own = tag_of(found) + "/";
    return own.starts_with((tag / "").lexically_normal().string());
  }

  std::vector<std::string> choices() const {
    std::vector<std::string> lines;
    lines.reserve(left_.size());
    for (const Found* found : left_) {
      lines.push_back(formatted("--tag {}  ({})", short_tag_of(*found), found->candidate.detail));
    }
    return lines;
  }

  void keep_tagged(const std::string& tag) {
    const auto is_other = [&](const Found* found) { return !is_tagged(*found, tag); };
    if (std::ranges::all_of(left_, is_other)) {
      throw not_found("{}: it has no checkpoint called '{}'. It has:", root_.string(), tag)
          .with_details(choices());
    }
    std::erase_if(left_, is_other);
  }

  void keep_model(std::optional<int64_t> index) {
    const auto is_other = [&](const Found* found) {
      return found->candidate.model_index != index.value_or(0);
    };
    if (!std::ranges::all_of(left_, is_other)) {
      std::erase_if(left_, is_other);
    } else if (index) {
      throw not_found("{}: it has no model with --model-index {}. It has:", root_.string(), *index)
          .with_details(choices());
    }
  }

  /// Only among names that differ in nothing but a number.
  void keep_highest_step() {
    const auto without_digits = [&](const Found* found) {
      std::string tag = tag_of(*found);
      std::erase_if(tag, [](char letter) { return letter >= '0' && letter <= '9'; });
      return tag;
    };
    const Found* last =
        std::ranges::max(left_, natural_less, [&](const Found* f) { return tag_of(*f); });
    const std::string step = *fs::path(tag_of(*last)).begin();
    const std::string stem = without_digits(last).substr(0, without_digits(last).find('/'));
    std::erase_if(left_, [&](const Found* found) {
      const std::string own = without_digits(found);
      return !is_tagged(*found, step) && own.substr(0, own.find('/')) == stem;
    });
  }

  fs::path root_;
  std::vector<Found> all_;
  std::vector<const Found*> left_;
};

Located located_at(Found found, const fs::path& given) {
  Located located{.candidate = std::move(found.candidate)};
  // What lies beside a lone file need have nothing to do with it.
  if (located.candidate.standing != Standing::kLooseFile || is_folder(given)) {
    located.side_files = side_files_in(found.folder);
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
    if (!claimed.contains(name) && is_file(*folder / name)) files.push_back(*folder / name);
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

  Chooser chooser(given, find_below(given));
  Located located = located_at(chooser.choose(choice), given);
  if (const std::vector<std::string> others = chooser.passed_over(); !others.empty()) {
    located.notes.push_back(
        formatted("left out other weights here (--tag picks them): {}", abridged(others)));
  }
  return located;
}

Checkpoint open_checkpoint(const fs::path& path, const SourceOptions& options, Wanted wanted) {
  Located located = locate(path, options);
  wanted.key = options.key;
  Checkpoint checkpoint = located.candidate.read({std::move(wanted), options.shapes});
  checkpoint.origin.model_index = located.candidate.model_index;
  Origin& origin = checkpoint.origin;
  if (origin.format.empty()) origin.format = located.candidate.format;
  if (origin.detail.empty()) origin.detail = located.candidate.detail;
  origin.path = located.candidate.path;
  checkpoint.side_files = std::move(located.side_files);
  checkpoint.notes.insert(checkpoint.notes.begin(), located.notes.begin(), located.notes.end());
  return checkpoint;
}

}  // namespace reshard
