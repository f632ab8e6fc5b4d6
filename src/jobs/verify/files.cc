#include "storage/files.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "jobs/check/steps.h"
#include "jobs/verify/checks.h"

namespace reshard {
namespace {

bool is_counter(const KeyPath& path) {
  if (path.empty()) return false;
  return ends_in_component(path.back().text, "step") ||
         (path.size() == 1 && is_one_of(path[0].text, {"global_steps", "iteration"}));
}

void count(const StoredFile& stored, const Leaf& leaf,
           std::map<std::string, StepCounts>& all_counts) {
  const std::string counter = leaf.path.size() == 1 ? leaf.path[0].text : "step";
  // A DCP's folder tells one of accelerate's optimizers from another.
  const std::string role =
      is_folder(stored.path) ? stored.path.string() : without_numbers(stored.path.string());
  StepCounts& counts = all_counts[counter + '\0' + role];
  if (leaf.tensor() != nullptr) {
    counts.add(*leaf.tensor());
  } else if (leaf.value().root.is(Value::Kind::kInteger)) {
    counts.add(stored.path.string(), leaf.value().root.real());
  }
}

void report(const StepCounts::Mixture& mixture, Findings& findings) {
  const auto is_unreported = [&](const std::vector<std::string>& files) {
    return !findings.has_one_naming(Problem::Kind::kMixed, files);
  };
  if (std::ranges::count_if(mixture.files_by_step, is_unreported) < 2) return;
  if (mixture.may_be_chance) {
    findings.skip("whether all files are of one save: " + join(mixture.error.details(), "; "));
  } else {
    findings.add(Problem::Kind::kMixed, mixture.error);
  }
}

void find_surplus_shards(const Origin& origin, Findings& findings) {
  std::set<Location> folders;
  std::set<std::string> patterns;
  std::set<std::string> names;
  for (const Location& file : origin.files) {
    if (!contains(file.filename(), "-of-")) continue;
    folders.insert(parent_of(file));
    patterns.insert(without_numbers(file.filename()));
    names.insert(file.filename());
  }
  for (const Location& path : folders) {
    const Folder folder = Folder::list(path);
    for (const std::string& name : folder.names) {
      if (names.contains(name) || !patterns.contains(without_numbers(name))) continue;
      findings.add(
          Problem::Kind::kSurplus,
          damaged("{}: the index does not name it", folder / name).with_cause(Cause::kMixedSaves));
    }
  }
}

/// For names that end in a rank, as those of RNG state and of FSDP's per-rank files do.
void find_rank_gaps(std::span<const StoredFile> stored, int64_t least_ranks, Findings& findings) {
  if (stored.empty()) return;
  std::set<std::pair<std::string, std::string>> sets;
  int64_t count = least_ranks;
  for (const StoredFile& file : stored) {
    const std::string stem = (file.path.parent_path() / file.path.stem()).string();
    const std::string prefix = stem.substr(0, stem.find_last_not_of("0123456789") + 1);
    const std::optional<int64_t> rank = parse_count(stem.substr(prefix.size()));
    const bool is_of_every_rank = prefix.ends_with("rng_state_") ||
                                  prefix.ends_with("random_states_") ||
                                  prefix.ends_with("_rank_") || prefix.ends_with("_rank");
    if (!rank || *rank >= kMaxWorldSize || !is_of_every_rank || is_folder(file.path) ||
        stem != prefix + std::to_string(*rank))
      continue;
    sets.emplace(prefix, file.path.extension());
    count = std::max(count, *rank + 1);
  }
  for (const auto& ends : sets) {
    std::vector<std::string> missing;
    for (int64_t rank = 0; rank < count; ++rank) {
      std::string path = formatted("{}{}{}", ends.first, rank, ends.second);
      const Location& any = stored[0].path;
      if (!is_present(any.with_path(path.substr(any.prefix().size()))))
        missing.push_back(std::move(path));
    }
    if (missing.empty() || findings.has_one_naming(Problem::Kind::kMissing, missing)) continue;
    findings.add(
        not_found("{}*{}: of {} ranks' files, these are missing:", ends.first, ends.second, count)
            .with_details(missing));
  }
}

}  // namespace

bool find_mixed_steps(std::span<const StoredFile> stored, Findings& findings) {
  std::map<std::string, StepCounts> all_counts;
  for (const StoredFile& file : stored) {
    for (const Leaf& leaf : file.leaves) {
      try {
        if (is_counter(leaf.path)) count(file, leaf, all_counts);
      } catch (const Error& error) {
        findings.add(error);
      }
    }
  }
  bool has_compared = false;
  for (const auto& [key, counts] : all_counts) {
    if (const auto mixture = counts.mixture(key.substr(0, key.find('\0'))))
      report(*mixture, findings);
    has_compared = has_compared || counts.files() > 1;
  }
  return has_compared;
}

void find_file_faults(const Located& located, std::span<const StoredFile> stored,
                      const Checkpoint* model, Findings& findings) {
  for (const StoredFile& file : stored) {
    for (const Error& problem : file.problems) {
      // No framework writes such a zip.
      const bool is_odd_zip = problem.cause() == Cause::kUnknownCompression;
      findings.add(is_odd_zip ? Error(ErrorKind::kDamaged, problem.message()) : problem);
    }
    for (const Location& path : file.surplus) {
      findings.add(Problem::Kind::kSurplus,
                   damaged("{}: the metadata do not name it", path).with_cause(Cause::kMixedSaves));
    }
  }
  find_rank_gaps(stored, model != nullptr ? model->origin.ranks : 1, findings);
  if (const std::optional<Error> unfinished = unfinished_commit_in(located))
    findings.add(*unfinished);
  if (model == nullptr) return;
  find_surplus_shards(model->origin, findings);
  for (const Error& flaw : model->origin.flaws) findings.add(flaw);
}

}  // namespace reshard
