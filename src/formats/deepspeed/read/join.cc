#include <algorithm>
#include <map>
#include <set>

#include "containers/pickle/pickle.h"
#include "formats/deepspeed/affine_map.h"
#include "formats/deepspeed/autotp.h"
#include "formats/deepspeed/read/read.h"
#include "models/rules/builtin.h"
#include "models/rules/joiner.h"
#include "state/parameters.h"

namespace reshard::deepspeed {
namespace {

/// Merges the ranks' groups. A stage leaves out the groups that it has no parameters for, so groups
/// are matched by their settings. Tied modules come first, as they would on a single stage.
Optimizer join_groups(std::span<const Checkpoint> ranks) {
  Optimizer optimizer;
  std::vector<std::pair<std::string, int>> keys;
  std::set<std::string> seen;
  for (const Checkpoint& rank : ranks) {
    const std::vector<OptimizerGroup>& groups = rank.optimizer.value().groups;
    std::vector<std::pair<std::string, int>> own_keys;
    std::map<std::string, int> repeats;
    for (const OptimizerGroup& group : groups) {
      const std::string settings = pickle(group.settings.root);
      own_keys.emplace_back(settings, repeats[settings]++);
    }
    // Go backwards, so that a new group can be put before the one that follows it on this stage.
    auto next = std::ssize(keys);
    for (size_t i = groups.size(); i-- > 0;) {
      const auto known = std::ranges::find(keys, own_keys[i]);
      if (known != keys.end()) {
        next = known - keys.begin();
      } else {
        keys.insert(keys.begin() + next, own_keys[i]);
        optimizer.groups.insert(optimizer.groups.begin() + next, {groups[i].settings});
      }
      std::ranges::copy_if(groups[i].members, std::back_inserter(optimizer.groups[next].members),
                           [&](const std::string& name) { return seen.insert(name).second; });
    }
  }
  for (OptimizerGroup& group : optimizer.groups)
    std::ranges::stable_partition(group.members, [](const std::string& name) {
      return key_in_tied_module(name).has_value();
    });
  return optimizer;
}

void trim_vocabulary(Checkpoint& whole) {
  const std::optional<int64_t> size = universal_info_of(whole).count("original_vocab_size");
  for (Parameter& parameter : whole.parameters) {
    const Rule* rule = find_rule(whole.rules, parameter.name);
    const std::optional<Tensor>& tensor = parameter.weight ? parameter.weight : parameter.master;
    if (!size || rule == nullptr || !rule->is_vocabulary || !tensor || tensor->rank() == 0 ||
        tensor->shape()[0] <= *size)
      continue;
    whole.notes.add(formatted("cut '{}' from {} rows to the original_vocab_size of {}",
                              parameter.name, tensor->shape()[0], *size));
    parameter = with_rows(parameter, *size);
  }
}

}  // namespace

void join_model_ranks(std::span<const Checkpoint> ranks, int64_t tensor_ranks, Checkpoint& whole) {
  Joiner joiner;
  std::set<std::pair<int64_t, std::string>> tied;
  std::unordered_map<std::string, Parameter> mapped;
  if (tensor_ranks > 1 && tensor_ranks == std::ssize(ranks))
    mapped = join_autotp_ranks(ranks, whole.rules);
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    const int64_t tensor_rank = rank % tensor_ranks;
    for (Parameter share : ranks[rank].parameters) {
      if (const auto joined = mapped.find(share.name); joined != mapped.end()) {
        if (rank == 0) joiner.add(joined->second, 0, 1, ranks[0].origin.path.string());
        whole.origin.was_joined_by_rules = true;
        continue;
      }
      // Later stages have a tied module whole, but train only the part of it that they use.
      if (key_in_tied_module(share.optimizer_name) &&
          !tied.emplace(tensor_rank, share.optimizer_name).second)
        continue;
      if (share.name.empty()) share.name = share.optimizer_name;
      joiner.add(std::move(share), tensor_rank, tensor_ranks, ranks[rank].origin.path.string());
    }
  }
  const std::vector<Parameter> samples = joiner.samples();
  append(whole.rules, join_rules(whole, samples));
  joiner.join_into(whole, rules_for(whole, samples));
  if (tensor_ranks > 1) trim_vocabulary(whole);
  for (Parameter& parameter : whole.parameters) {
    if (!parameter.weight) parameter.name.clear();
  }
  if (ranks[0].optimizer) whole.optimizer = join_groups(ranks);
  if (model_file_of(whole).has("module")) return;
  std::ranges::stable_sort(whole.parameters, {},
                           [](const Parameter& one) { return pipeline_layer_of(one.name); });
}

}  // namespace reshard::deepspeed
