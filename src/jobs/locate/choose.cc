#include "jobs/locate/choose.h"

#include <algorithm>

#include "base/text.h"
#include "formats/driver.h"

namespace reshard {
namespace {

auto preference_for(const Found* found) {
  const bool is_training = found->candidate.priority == Candidate::Priority::kTraining;
  return std::tuple(is_training, is_training ? 0 : -found->depth, found->candidate.priority);
}

/// A path that is the same for a link, such as "last", and for the checkpoint that it points to.
Location identity_of(const Found& found) {
  const Location first = found.folder / found.candidate.members.front();
  // Shards in the Hugging Face cache are links, and two revisions may share their first.
  if (found.candidate.members.size() == 1) return canonical(first);
  return canonical(found.folder) / first.filename();
}

struct RunStep {
  /// The path without the numbers that change, which the steps of one run share.
  std::string run;
  int64_t number = 0;
};

/// Reads the step from a name like "checkpoint-500", "epoch=1-step=100.ckpt" or "20".
std::optional<RunStep> step_in_name(std::string name) {
  constexpr std::string_view kDigits = "0123456789";
  const std::string stem = name.substr(0, name.find('.'));
  std::optional<int64_t> number = parse_count(stem);
  size_t first_word = number ? 0 : std::string::npos;
  for (const std::string_view word : {"step", "iter", "epoch", "checkpoint", "ckpt"}) {
    const size_t at = name.find(word);
    first_word = std::min(first_word, at);
    const size_t digits = name.find_first_of(kDigits, at);
    if (number || digits == std::string::npos) continue;
    number = parse_count(name.substr(digits, name.find_first_not_of(kDigits, digits) - digits));
  }
  if (!number) return std::nullopt;
  const auto is_digit = [&](char letter) { return kDigits.find(letter) != std::string::npos; };
  name.erase(std::remove_if(name.begin() + static_cast<int64_t>(first_word), name.end(), is_digit),
             name.end());
  return RunStep{std::move(name), *number};
}

/// Reads the step from the last part of the path that has one.
std::optional<RunStep> step_in(Path path) {
  for (; !path.empty() && path.has_relative_path(); path = path.parent_path()) {
    if (const std::optional<RunStep> step = step_in_name(lowercase(path.filename().string())))
      return RunStep{path.parent_path() / step->run, step->number};
  }
  return std::nullopt;
}

class Chooser {
 public:
  Chooser(const Location& root, const std::vector<Found>& all) : root_(root), all_(all) {
    for (const Found& found : all) remaining_.push_back(&found);
  }

  Chosen choose(const SourceOptions& options) && {
    if (options.tag.empty() || options.tag == "latest") follow_pointers();
    if (options.tag == "latest") {
      keep_highest_steps();
    } else if (!options.tag.empty()) {
      keep_tagged(options.tag);
    }
    keep_model(options.model_index);
    const auto best = preference_for(std::ranges::max(remaining_, {}, preference_for));
    std::erase_if(remaining_, [&](const Found* found) { return preference_for(found) != best; });
    drop_aliases();
    if (remaining_.size() > 1) {
      const bool has_steps = options.tag.empty() && step_in(tag_of(*remaining_[0]));
      throw ambiguous("{}: it holds more than one checkpoint:", root_)
          .with_choices(choices())
          .with_hint(message("pass one of these{}, or give its path",
                             has_steps
                                 ? message(", or {} for the highest step", option::kTag("latest"))
                                 : Message()));
    }
    Chosen chosen{*remaining_[0]};
    for (const Found& found : all_) {
      if (identity_of(found) != identity_of(chosen.found))
        chosen.passed_over.push_back(tag_of(found));
    }
    if (options.tag == "latest") {
      require_no_later_folder(chosen.found);
      chosen.previous = step_before(chosen.found);
    }
    return chosen;
  }

 private:
  std::string tag_of(const Found& found) const {
    return found.candidate.path.path().lexically_proximate(root_.path());
  }

  /// The Trainer numbers the folder that holds DeepSpeed's pointer and its one tag.
  std::optional<RunStep> step_of(const Found& found) const {
    const Location& pointer = found.candidate.pointer;
    const auto outer =
        pointer.empty() ? std::nullopt
                        : step_in(pointer.path().parent_path().lexically_proximate(root_.path()));
    return outer ? outer : step_in(tag_of(found));
  }

  /// Throws if a folder has a higher step than `newest`, since a save begins by making its folder.
  /// A step that a pointer file names is trusted without this check.
  void require_no_later_folder(const Found& newest) const {
    Location folder = root_;
    for (const Path& part : Path(tag_of(newest))) {
      const std::optional<RunStep> own = step_in_name(lowercase(part.string()));
      const Location above = std::exchange(folder, folder / part);
      const Location& pointer = newest.candidate.pointer;
      if (!own || (!pointer.empty() && is_same_file(above, parent_of(pointer)))) continue;
      for (const std::string& name : Folder::list(above).names) {
        const std::optional<RunStep> other = step_in_name(lowercase(name));
        if (!other || other->run != own->run || other->number <= own->number ||
            !is_folder(above / name))
          continue;
        throw damaged("{}: it is the newest step, but only half written: it has no weights",
                      above / name)
            .with_hint(formatted("give the path of the step that you want, such as {}",
                                 shell_quoted(folder.string())));
      }
    }
  }

  std::optional<Found> step_before(const Found& newest) const {
    const std::optional<RunStep> last = step_of(newest);
    std::optional<Found> before;
    int64_t highest = -1;
    for (const Found& found : all_) {
      const std::optional<RunStep> step = step_of(found);
      if (!last || !step || step->run != last->run || step->number >= last->number ||
          step->number <= highest || found.candidate.priority < newest.candidate.priority ||
          found.candidate.model_index != newest.candidate.model_index)
        continue;
      before = found;
      highest = step->number;
    }
    return before;
  }

  bool is_tagged(const Found& found, const Path& tag) const {
    return contains("/" + tag_of(found) + "/", ("/" / tag / "").lexically_normal().string());
  }

  /// The shortest tag that picks `found` and no other checkpoint.
  std::string short_tag_of(const Found& found) const {
    Path tag;
    for (const Path& part : Path(tag_of(found))) {
      tag /= part;
      if (std::ranges::count_if(remaining_,
                                [&](const Found* other) { return is_tagged(*other, tag); }) == 1)
        break;
    }
    return tag;
  }

  std::vector<Message> choices() const {
    // The tags take quadratic time, so a very long list ends in whole paths.
    constexpr size_t kMostShortened = 200;
    std::vector<Message> lines;
    for (const Found* found : remaining_) {
      const std::string tag = lines.size() < kMostShortened ? short_tag_of(*found) : tag_of(*found);
      lines.push_back(message("{}  ({})", option::kTag(tag), found->candidate.detail));
    }
    return lines;
  }

  /// Where a pointer file names a run's latest whole checkpoint, this drops the run's others.
  void follow_pointers() {
    std::map<Location, Location> targets;
    for (const Found* found : remaining_) {
      const Location& pointer = found->candidate.pointer;
      if (found->depth > 0 && !pointer.empty()) targets.emplace(pointer, pointed_at(pointer));
    }
    for (const auto& entry : targets) {
      const auto is_target = [&](const Found* found) {
        return is_same_file(found->folder, entry.second);
      };
      if (std::ranges::none_of(remaining_, is_target)) {
        throw not_found("{}: it names {}, where there is no checkpoint. There is:", entry.first,
                        entry.second)
            .with_cause(Cause::kDanglingPointer)
            .with_choices(choices());
      }
      std::erase_if(remaining_, [&](const Found* found) {
        return found->candidate.pointer == entry.first && !is_target(found);
      });
    }
  }

  void keep_tagged(const std::string& tag) {
    const auto is_other = [&](const Found* found) { return !is_tagged(*found, tag); };
    if (std::ranges::all_of(remaining_, is_other)) {
      throw not_found("{}: it has no checkpoint called '{}'. It has:", root_, tag)
          .with_choices(choices());
    }
    std::erase_if(remaining_, is_other);
  }

  void keep_model(std::optional<int64_t> index) {
    const auto is_other = [&](const Found* found) {
      return found->candidate.model_index != index.value_or(0);
    };
    if (!std::ranges::all_of(remaining_, is_other)) {
      std::erase_if(remaining_, is_other);
    } else if (index) {
      throw not_found("{}: it has no model with {}. It has:", root_, option::kModelIndex(*index))
          .with_choices(choices());
    }
  }

  /// Steps of different runs cannot be compared, so each run keeps its own highest.
  void keep_highest_steps() {
    std::map<std::string, int64_t> highest;
    for (const Found* found : remaining_) {
      if (const auto step = step_of(*found))
        highest[step->run] = std::max(highest[step->run], step->number);
    }
    std::erase_if(remaining_, [&](const Found* found) {
      const std::optional<RunStep> step = step_of(*found);
      return !highest.empty() && (!step || step->number != highest[step->run]);
    });
  }

  void drop_aliases() {
    std::ranges::stable_partition(
        remaining_, [&](const Found* found) { return step_in(tag_of(*found)).has_value(); });
    std::set<Location> seen;
    std::erase_if(remaining_,
                  [&](const Found* found) { return !seen.insert(identity_of(*found)).second; });
  }

  const Location& root_;
  const std::vector<Found>& all_;
  std::vector<const Found*> remaining_;
};

}  // namespace

Chosen choose(const Location& root, const std::vector<Found>& all, const SourceOptions& options) {
  if (all.empty()) {
    throw not_found("{}: there is no checkpoint in this folder", root)
        .with_hint("give a run folder, a checkpoint folder or a weights file");
  }
  return Chooser(root, all).choose(options);
}

}  // namespace reshard
