#include "jobs/verify_files.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/text.h"
#include "engine/os.h"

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
using Census = std::map<std::string, std::set<double>>;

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
  for (const auto& [file, steps] : census) {
    if (steps.size() > 1) return;  // Its parameters do not all move at each step.
    files_by_step[*steps.begin()].push_back(file);
  }
  if (files_by_step.size() < 2) return;
  std::vector<std::string> lines;
  size_t unreported = 0;
  for (const auto& [step, files] : files_by_step) {
    lines.push_back(formatted("{} {}: {}", counter, step, abridged(files)));
    unreported += findings.has_one_naming(files) ? 0 : 1;
  }
  if (unreported < 2) return;
  findings.add(Problem::Kind::kMixed, damaged("the files are from different steps:")
                                          .with_details(std::move(lines))
                                          .with_hint(kMixedHint));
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

}  // namespace reshard
