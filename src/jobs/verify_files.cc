#include "jobs/verify_files.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/phrases.h"
#include "core/text.h"
#include "engine/staging.h"

namespace reshard {
namespace {

/// Equal for the files that ranks write in the same role.
std::string without_numbers(std::string_view path) {
  std::string pattern;
  for (const char letter : path) {
    if (letter < '0' || letter > '9') {
      pattern += letter;
    } else if (!pattern.ends_with('#')) {
      pattern += '#';
    }
  }
  return pattern;
}

bool is_counter(const KeyPath& path) {
  if (path.empty()) return false;
  return ends_in_component(path.back().text, "step") ||
         (path.size() == 1 && is_one_of(path[0].text, {"global_steps", "iteration"}));
}

/// The values that each file has for one counter.
using Census = std::map<std::string, std::multiset<double>>;

void count(const StoredFile& stored, const Leaf& leaf, std::map<std::string, Census>& censuses) {
  std::string file = stored.path;
  std::optional<double> value;
  if (const Tensor* tensor = leaf.tensor(); tensor != nullptr && tensor->numel() == 1) {
    if (tensor->problem() != nullptr || !is_real(tensor->dtype())) return;
    tensor->visit_range(0, 1, 0, [&](const Run& run) {
      const Source* holder = run.source->locus().file;
      file = holder != nullptr ? holder->name() : "";
    });
    value = read_numbers(*tensor)[0];
  } else if (tensor == nullptr && leaf.value().root.is(Value::Kind::kInteger)) {
    value = leaf.value().root.real();
  }
  if (!value || !std::isfinite(*value) || file.empty()) return;
  const std::string counter = leaf.path.size() == 1 ? leaf.path[0].text : "step";
  // A DCP's folder tells one of accelerate's optimizers from another.
  const std::string role = is_folder(stored.path) ? stored.path.string() : without_numbers(file);
  censuses[counter + '\0' + role][file].insert(*value);
}

void report(const std::string& counter, const Census& census, Findings& findings) {
  std::map<double, std::vector<std::string>> files_by_step;
  bool may_be_chance = false;
  for (const auto& [file, steps] : census) {
    if (*steps.begin() != *steps.rbegin()) return;  // Its parameters do not all move at each step.
    files_by_step[*steps.begin()].push_back(file);
    // A DCP's file may by chance have only the counters of a layer that was skipped at times.
    may_be_chance = may_be_chance || (file.ends_with(".distcp") && steps.size() < 3);
  }
  if (files_by_step.size() < 2) return;
  std::vector<std::string> lines;
  size_t unreported = 0;
  for (const auto& [step, files] : files_by_step) {
    lines.push_back(formatted("{} {}: {}", counter, step, abridged(files)));
    unreported += findings.has_one_naming(Problem::Kind::kMixed, files) ? 0 : 1;
  }
  if (unreported < 2) return;
  if (may_be_chance) {
    findings.skip("whether all files are of one save: " + join(lines, "; "));
    return;
  }
  findings.add(Problem::Kind::kMixed, damaged("the files are from different steps:")
                                          .with_details(std::move(lines))
                                          .with_hint(kMixedHint));
}

void find_surplus_shards(const Origin& origin, Findings& findings) {
  std::set<fs::path> folders;
  std::set<std::string> patterns;
  std::set<std::string> names;
  for (const fs::path& file : origin.files) {
    if (!contains(file.filename().native(), "-of-")) continue;
    folders.insert(parent_of(file));
    patterns.insert(without_numbers(file.filename().native()));
    names.insert(file.filename());
  }
  for (const fs::path& path : folders) {
    const Folder folder = Folder::list(path);
    for (const std::string& name : folder.names) {
      if (names.contains(name) || !patterns.contains(without_numbers(name))) continue;
      findings.add(Problem::Kind::kSurplus,
                   damaged("{}: the index does not name it", (folder / name).string())
                       .with_hint(kMixedHint));
    }
  }
}

/// We can do without these, and the frameworks cannot.
void find_missing_index(const Located& located, const Origin& origin, Findings& findings) {
  const std::vector<std::string>& names = located.candidate.members;
  const auto is_index = [](const std::string& name) { return name.ends_with(".index.json"); };
  if (origin.format == "hf" && names.size() > 1 && std::ranges::none_of(names, is_index))
    findings.add(not_found("{}: its shards have no index", located.folder.string()));
  if (origin.format == "megatron-dist" && !is_present(located.folder / "metadata.json"))
    findings.add(not_found("{}: it is missing", (located.folder / "metadata.json").string()));
}

/// For names that end in a rank, as those of RNG state and of FSDP's per-rank files do.
void find_rank_gaps(std::span<const StoredFile> stored, int64_t least_ranks, Findings& findings) {
  std::set<std::pair<std::string, std::string>> sets;
  int64_t count = least_ranks;
  for (const StoredFile& file : stored) {
    const std::string stem = fs::path(file.path).replace_extension();
    const std::string prefix = stem.substr(0, stem.find_last_not_of("0123456789") + 1);
    const std::optional<int64_t> rank = parse_count(stem.substr(prefix.size()));
    const bool is_of_every_rank = prefix.ends_with("rng_state_") ||
                                  prefix.ends_with("random_states_") ||
                                  prefix.ends_with("_rank_") || prefix.ends_with("_rank");
    if (!rank || *rank >= kMostRanks || !is_of_every_rank || is_folder(file.path) ||
        stem != prefix + std::to_string(*rank))
      continue;
    sets.emplace(prefix, file.path.extension());
    count = std::max(count, *rank + 1);
  }
  for (const auto& ends : sets) {
    std::vector<std::string> missing;
    for (int64_t rank = 0; rank < count; ++rank) {
      std::string path = formatted("{}{}{}", ends.first, rank, ends.second);
      if (!is_present(path)) missing.push_back(std::move(path));
    }
    if (missing.empty() || findings.has_one_naming(Problem::Kind::kMissing, missing)) continue;
    findings.add(
        not_found("{}*{}: of {} ranks' files, these are missing:", ends.first, ends.second, count)
            .with_details(std::move(missing)));
  }
}

/// A job may choose any tag, so this is only a suspicion.
void compare_step_with_tag(const Checkpoint& model, Findings& findings) {
  const auto named = match_numbered("global_step#", own_name(model.origin.path));
  const std::optional<Document> steps = model.extra("global_steps");
  if (!named || !steps || !steps->root.is(Value::Kind::kInteger) ||
      steps->root.integer() == named->front())
    return;
  findings.skip(formatted("whether the model files are of this save: they record step {}",
                          steps->root.integer()));
}

}  // namespace

bool find_mixed_steps(std::span<const StoredFile> stored, Findings& findings) {
  std::map<std::string, Census> censuses;
  for (const StoredFile& file : stored) {
    for (const Leaf& leaf : file.leaves) {
      try {
        if (is_counter(leaf.path)) count(file, leaf, censuses);
      } catch (const Error& error) {
        findings.add(error);
      }
    }
  }
  bool has_compared = false;
  for (const auto& [key, census] : censuses) {
    report(key.substr(0, key.find('\0')), census, findings);
    has_compared = has_compared || census.size() > 1;
  }
  return has_compared;
}

void find_file_faults(const Located& located, std::span<const StoredFile> stored,
                      const Checkpoint* model, Findings& findings) {
  for (const StoredFile& file : stored) {
    for (const Error& problem : file.problems) {
      // No framework writes such a zip.
      const bool is_odd_zip = contains(problem.message(), phrases::kZipMethod);
      findings.add(is_odd_zip ? damaged("{}", problem.message()) : problem);
    }
    for (const fs::path& path : file.surplus) {
      findings.add(Problem::Kind::kSurplus,
                   damaged("{}: the metadata do not name it", path.string()).with_hint(kMixedHint));
    }
  }
  find_rank_gaps(stored, model != nullptr ? model->origin.ranks : 1, findings);
  for (const fs::path& folder : {located.folder, located.candidate.home}) {
    if (const std::optional<Error> unfinished = Staging::unfinished_commit_in(folder))
      findings.add(*unfinished);
  }
  if (model == nullptr) return;
  find_surplus_shards(model->origin, findings);
  find_missing_index(located, model->origin, findings);
  compare_step_with_tag(*model, findings);
}

void find_copied_ranks(std::span<const StoredFile> stored, const std::set<std::string>& holders,
                       Findings& findings) {
  constexpr size_t kFewestStorages = 3;
  std::map<std::vector<uint32_t>, fs::path> firsts;
  for (const StoredFile& file : stored) {
    // In ZeRO stage 3 these have only pieces of frozen weights, which may well be constants.
    const bool may_repeat = matches_glob("zero_pp_rank_*_model_states.pt", file.path.filename());
    if (may_repeat || !holders.contains(file.path) ||
        std::set(file.storage_crcs.begin(), file.storage_crcs.end()).size() < kFewestStorages)
      continue;
    const auto [first, is_new] = firsts.emplace(file.storage_crcs, file.path);
    if (is_new || without_numbers(first->second.native()) != without_numbers(file.path.native()))
      continue;
    findings.add(damaged("{}: it has the same tensors as {}, and should have its own rank's",
                         file.path.string(), first->second.string())
                     .with_hint(kMixedHint));
  }
}

}  // namespace reshard
