#include "jobs/check/steps.h"

#include <cmath>

#include "base/text.h"
#include "engine/read/gather.h"
#include "kernels/compare.h"

namespace reshard {

void StepCounts::add(const std::string& file, double step) {
  const std::scoped_lock lock(mutex_);
  if (std::isfinite(step)) steps_[file].insert(step);
}

void StepCounts::add(const Tensor& counter) {
  if (counter.numel() != 1 || counter.problem() != nullptr || !is_real(counter.dtype())) return;
  counter.visit_all([&](const Run& run) {
    if (const Source* file = run.source->file_position().file)
      add(file->name(), read_numbers(counter)[0]);
  });
}

std::optional<StepCounts::Mixture> StepCounts::mixture(std::string_view counter) const {
  constexpr size_t kFewestCounters = 3;
  std::map<double, std::vector<std::string>> files_by_step;
  bool may_be_chance = false;
  for (const auto& [file, steps] : steps_) {
    if (*steps.begin() != *steps.rbegin()) return std::nullopt;
    files_by_step[*steps.begin()].push_back(file);
    // Only a DCP spreads its counters over its files, so that each may have very few.
    may_be_chance = may_be_chance || (file.ends_with(".distcp") && steps.size() < kFewestCounters);
  }
  if (files_by_step.size() < 2) return std::nullopt;
  std::vector<std::string> lines;
  std::vector<std::vector<std::string>> groups;
  for (const auto& [step, files] : files_by_step) {
    lines.push_back(formatted("{} {}: {}", counter, step, join(files, ", ")));
    groups.push_back(files);
  }
  return Mixture{damaged("the files are from different steps:")
                     .with_details(lines)
                     .with_cause(Cause::kMixedSaves),
                 std::move(groups), may_be_chance};
}

}  // namespace reshard
