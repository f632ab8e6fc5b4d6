#include <cmath>

#include "base/text.h"
#include "jobs/verify/checks.h"

namespace reshard {
namespace {

using Kind = Problem::Kind;
using Item = Scanner::Item;

std::string describe(const NonFinite& found) {
  std::vector<std::string> parts;
  if (found.nans > 0) parts.push_back(formatted("{} NaN", found.nans));
  if (found.infinities > 0) parts.push_back(formatted("{} Inf", found.infinities));
  return join(parts, " and ");
}

}  // namespace

void ValueChecks::add_count(NonFinite& count, Elements block) {
  const NonFinite found = count_non_finite(block);
  if (!found.any()) return;
  const std::scoped_lock lock(mutex_);
  count.add(found);
}

std::vector<NonFinite> ValueChecks::count_in(std::span<const Item> items) {
  std::vector<NonFinite> counts(items.size());
  scanner_.scan(items, [&](size_t item, int64_t /*first*/, std::span<const Elements> blocks) {
    add_count(counts[item], blocks[0]);
  });
  return counts;
}

void ValueChecks::find_non_finite(std::span<const Subject> subjects) {
  std::vector<Item> items;
  for (const Subject& subject : subjects) items.push_back({subject.tensor});
  const std::vector<NonFinite> counts = count_in(items);
  for (size_t i = 0; i < subjects.size(); ++i) report(subjects[i], counts[i]);
}

/// Reports a tensor's NaN and Inf. It reads the tensor again piece by piece, to name the files.
void ValueChecks::report(const Subject& subject, const NonFinite& total) {
  if (!total.any()) return;
  std::vector<Item> pieces;
  std::vector<std::string> files;
  subject.tensor.visit_all_stored([&](const Run& run) {
    if (const Source* file = run.source->file_position().file) {
      pieces.push_back({Tensor::of_run(run)});
      files.push_back(file->name());
    }
  });
  const std::vector<NonFinite> counts = count_in(pieces);
  std::map<std::string, NonFinite, decltype(&natural_less)> by_file(natural_less);
  for (size_t i = 0; i < files.size(); ++i) {
    if (counts[i].any()) by_file[files[i]].add(counts[i]);
  }
  std::vector<std::string> lines;
  for (const auto& [file, count] : by_file)
    lines.push_back(formatted("{} in {}", describe(count), file));

  using enum Subject::Leniency;
  if (subject.leniency == kAll || (subject.leniency == kInfinities && total.nans == 0)) {
    findings_.note(
        formatted("'{}', which is not trained, has {}", subject.name, join(lines, ", ")));
    return;
  }
  findings_.add(Kind::kNotFinite,
                damaged("{}'{}' has {}:", subject.is_master ? "the master weight " : "",
                        subject.name, describe(total))
                    .with_details(lines),
                subject.name);
}

void ValueChecks::compare_masters(std::span<const std::array<Subject, 2>> pairs) {
  std::vector<Item> items;
  for (const auto& [master, weight] : pairs) items.push_back({master.tensor, weight.tensor});
  std::vector<std::array<NonFinite, 2>> counts(pairs.size());
  std::vector<Difference> differences(pairs.size());
  scanner_.scan(items, [&](size_t i, int64_t first, std::span<const Elements> blocks) {
    for (size_t side = 0; side < 2; ++side) add_count(counts[i].at(side), blocks[side]);
    const Difference found = compare_rounded(blocks[0], blocks[1], first);
    const std::scoped_lock lock(mutex_);
    differences[i].add(found);
  });
  for (size_t i = 0; i < pairs.size(); ++i) {
    for (size_t side = 0; side < 2; ++side) report(pairs[i].at(side), counts[i].at(side));
    if (differences[i].count == 0) continue;
    const std::string& name = pairs[i][0].name;
    findings_.add(
        Kind::kMaster,
        damaged("the master weight '{}' does not round to the model's in {}, by up to {:.3g}", name,
                counted(differences[i].count, "element"), differences[i].error),
        name);
  }
}

void ValueChecks::compare_replicas(std::span<const ReplicaChecks::Check> checks) {
  std::vector<Item> pairs;
  for (const auto& [name, replica] : checks) pairs.push_back({replica->kept, replica->copy});
  const std::vector<Difference> differences = scanner_.compare(pairs);
  for (size_t i = 0; i < checks.size(); ++i) {
    if (differences[i].count == 0) continue;
    const std::string text = checks[i].describe(differences[i]);
    if (checks[i].replica->must_match || !std::isfinite(differences[i].error)) {
      findings_.add(Kind::kReplicas, damaged("{}", text), checks[i].name);
    } else {
      findings_.note(text + ", as a buffer may");
    }
  }
}

}  // namespace reshard
