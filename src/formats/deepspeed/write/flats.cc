#include <algorithm>
#include <unordered_map>

#include "formats/deepspeed/write/write.h"

namespace reshard::deepspeed {
namespace {

using Members = std::vector<const Parameter*>;

constexpr int64_t kAlignmentBytes = 16;

Dims numels_of(std::span<const Parameter* const> members) {
  Dims numels;
  for (const Parameter* member : members) numels.push_back(member->master.value().numel());
  return numels;
}

/// The flat tensor of a group in stages 1 and 2. `members` lists one expert rank after another.
Flat whole_group(size_t group, const Members& members, int64_t expert_ranks,
                 const ResumingJob& job) {
  if (job.data_ranks % expert_ranks != 0) {
    throw usage_error("{} is no multiple of the {} ranks that the experts are spread over",
                      option::kDp(job.data_ranks), expert_ranks);
  }
  if (members.size() % expert_ranks != 0)
    throw Malformed("its experts differ between the expert ranks");
  const int64_t slices = job.data_ranks / expert_ranks;
  const size_t each = members.size() / expert_ranks;
  const bool is_round_robin = job.is_round_robin && !job.has_bf16_optimizer;
  std::vector<Members> by_rank(expert_ranks);
  for (int64_t rank = 0; rank < expert_ranks; ++rank) {
    for (const size_t i : round_robin_order(each, is_round_robin ? slices : 1))
      by_rank[rank].push_back(members[(rank * each) + i]);
  }
  const Dims numels = numels_of(by_rank[0]);
  Dims gaps;
  const int64_t alignment = job.aligns_parameters ? kAlignmentBytes / width_of(job.dtype) : 1;
  for (const int64_t numel : numels) gaps.push_back(round_up(numel, alignment) - numel);
  gaps.back() = 0;  // No parameter follows the last one.
  return {group, std::move(by_rank), gaps, Partition(numels, gaps, slices, /*is_stage3=*/false),
          slices};
}

void add_sub_groups(size_t group, std::span<const Parameter* const> members, const ResumingJob& job,
                    std::vector<Flat>& flats) {
  for (const size_t length :
       sub_group_lengths(numels_of(members), job.data_ranks, job.sub_group_size)) {
    const auto own = members.first(length);
    flats.push_back({group,
                     {Members(own.begin(), own.end())},
                     {},
                     Partition(numels_of(own), {}, job.data_ranks, /*is_stage3=*/true),
                     job.data_ranks});
    members = members.subspan(length);
  }
}

}  // namespace

std::vector<Flat> flats_of(const Checkpoint& rank, std::vector<OptimizerGroup> groups,
                           const ResumingJob& job) {
  std::unordered_map<std::string, const Parameter*> by_name;
  OptimizerGroup all;
  for (const Parameter& parameter : rank.parameters) {
    if (parameter.optimizer_name.empty() || !parameter.master) continue;
    by_name.emplace(parameter.optimizer_name, &parameter);
    all.members.push_back(parameter.optimizer_name);
  }
  if (groups.empty() && !rank.optimizer) groups = {all};

  std::vector<Flat> flats;
  for (size_t group = 0; group < groups.size(); ++group) {
    Members members;
    for (const std::string& name : groups[group].members) {
      const auto found = by_name.extract(name);
      if (!found)
        throw Malformed(
            "the optimizer's groups list '{}', which it has no weight for, or list it twice", name);
      members.push_back(found.mapped());
    }
    if (members.empty()) continue;
    if (job.is_stage3()) {
      const auto wide = std::ranges::stable_partition(members, [&](const Parameter* one) {
        return !job.float32_parameters.contains(one->name);
      });
      add_sub_groups(group, {members.begin(), wide.begin()}, job, flats);
      add_sub_groups(group, wide, job, flats);
    } else {
      flats.push_back(
          whole_group(group, members, expert_ranks_of(groups[group].settings.root), job));
    }
  }
  if (!by_name.empty())
    throw Malformed("none of the optimizer's groups lists '{}'", by_name.begin()->first);
  return flats;
}

}  // namespace reshard::deepspeed
