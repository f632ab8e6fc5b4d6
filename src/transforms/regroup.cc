#include "transforms/regroup.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "containers/pickle/pickle.h"
#include "models/adapter_base.h"
#include "state/scheduler.h"

namespace reshard {
namespace {

/// For each group, the names of its members in a form that all saves of a model share.
std::vector<std::set<std::string>> members_of(const Optimizer& optimizer) {
  std::vector<std::set<std::string>> groups;
  for (const OptimizerGroup& group : optimizer.groups) {
    std::set<std::string>& names = groups.emplace_back();
    for (const std::string& member : group.members) names.insert(common_adapter_name(member));
  }
  return groups;
}

Error misfit(const Checkpoint& job, std::string_view problem) {
  return usage_error("{}: the optimizer's groups cannot become those of this job, since {}",
                     job.origin.path, problem)
      .with_hint(
          message("give the job the source's groups, or pass {}", option::kOptimizer(false)));
}

}  // namespace

void take_groups_of(const Checkpoint& job, Checkpoint& checkpoint) {
  if (!job.optimizer || !checkpoint.optimizer || job.optimizer->groups.empty()) return;
  Optimizer& optimizer = *checkpoint.optimizer;
  const std::vector<OptimizerGroup>& wanted = job.optimizer->groups;
  const std::vector<std::set<std::string>> wanted_names = members_of(*job.optimizer);
  std::unordered_map<std::string, size_t> places;
  for (size_t i = 0; i < wanted_names.size(); ++i) {
    for (const std::string& name : wanted_names[i]) places.emplace(name, i);
  }
  const std::vector<std::set<std::string>> own_names = members_of(optimizer);
  const auto is_placed = [&](const std::set<std::string>& names) {
    return std::ranges::all_of(names,
                               [&](const std::string& name) { return places.contains(name); });
  };
  if (own_names == wanted_names) return;
  if (!optimizer.has_names || !job.optimizer->has_names ||
      !std::ranges::all_of(own_names, is_placed)) {
    if (optimizer.groups.size() == wanted.size()) return;
    throw misfit(job, formatted("it has {} for {}, and not all parameters can be found in them",
                                wanted.size(), optimizer.groups.size()));
  }

  // A group that gets no members keeps the job's settings.
  std::vector<OptimizerGroup> groups;
  groups.reserve(wanted.size());
  for (const OptimizerGroup& group : wanted) groups.push_back({group.settings});
  std::vector<size_t> sources(groups.size(), 0);
  for (size_t source = 0; source < optimizer.groups.size(); ++source) {
    const OptimizerGroup& old = optimizer.groups[source];
    for (const std::string& member : old.members) {
      const size_t place = places.at(common_adapter_name(member));
      OptimizerGroup& group = groups[place];
      if (!group.members.empty() && sources[place] != source &&
          pickle(group.settings.root) != pickle(old.settings.root))
        throw misfit(job,
                     formatted("'{}' and '{}' have different settings", group.members[0], member));
      group.settings = old.settings;
      group.members.push_back(member);
      sources[place] = source;
    }
  }
  const size_t old_count = std::exchange(optimizer.groups, std::move(groups)).size();
  optimizer.as_saved.clear();
  follow_new_groups(checkpoint, old_count, sources);
  checkpoint.notes.add(
      "sorted the parameters into the new job's groups; each keeps the source's settings, such as "
      "its weight decay");
}

}  // namespace reshard
