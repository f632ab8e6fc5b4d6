#include "formats/megatron/optimizer.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/text.h"
#include "models/megatron/args.h"
#include "models/megatron/names.h"
#include "state/parameters.h"

namespace reshard {
namespace {

bool has_flag(Value group, std::string_view flag) {
  const Value value = group.get(flag);
  return value.is(Value::Kind::kBool) && value.boolean();
}

/// The oldest releases have no wd_mult, and apply weight decay to the first group.
bool decays(std::span<const Value> groups, size_t position) {
  const Value multiplier = groups[position].get("wd_mult");
  return multiplier.is_none() ? position == 0 : multiplier.real() != 0;
}

bool should_decay(const Parameter& parameter, const Settings& args) {
  const std::string& name = parameter.name;
  if (contains(name, ".q_layernorm.") || contains(name, ".k_layernorm."))
    return args.is_set("apply_wd_to_qk_layernorm");
  return shape_of(parameter).size() != 1 && !name.ends_with(".bias");
}

bool has_matching_decay(const Parameter& parameter, std::span<const Value> groups, size_t position,
                        const Settings& args) {
  constexpr std::string_view kForNorms = "rmsnorm_weight_decay_mult";
  if (contains(parameter.name, "norm") && parameter.name.ends_with("weight") &&
      args.has(kForNorms) && args.text("normalization") == "RMSNorm")
    return groups[position].at("wd_mult").real() == args.number(kForNorms);
  return decays(groups, position) == should_decay(parameter, args);
}

/// Release 0.19 leaves is_decoupled_lr false, and marks each group with its own learning rate.
bool has_decoupled_rate(Value group, const Settings& args) {
  if (has_flag(group, "is_decoupled_lr")) return true;
  return group.find("default_config") && !has_flag(group, "default_config") &&
         args.number("decoupled_lr") == group.at("max_lr").real();
}

Tensor step_tensor(double step) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(float)>>(static_cast<float>(step));
  return Tensor::literal(DType::kFloat32, {}, {bytes.begin(), bytes.end()});
}

}  // namespace

bool is_in(Scope scope, const Parameter& parameter) {
  return is_trainable(parameter) &&
         (scope == Scope::kAll || is_of_experts(parameter.name) == (scope == Scope::kExperts));
}

std::vector<ChainLink> links_in(Value saved) {
  std::vector<Value> chain;
  if (saved.is_sequence()) {
    chain.assign(saved.items().begin(), saved.items().end());
  } else if (!saved.pairs().empty() && saved.pairs()[0].key.is(Value::Kind::kInteger) &&
             !saved.find("buckets_coalesced")) {
    for (const Pair& pair : saved.pairs()) chain.push_back(pair.value);
  } else {
    chain = {saved};
  }
  if (chain.size() > 2) {
    throw unsupported("its chain has {} optimizers, and only those of experts are known",
                      chain.size())
        .with_cause(Cause::kUnreadableOptimizer);
  }
  std::vector<ChainLink> links;
  for (size_t i = 0; i < chain.size(); ++i) {
    const Scope scope = i == 0 ? Scope::kDense : Scope::kExperts;
    if (!chain[i].is_none())
      links.push_back({chain.size() == 1 ? Scope::kAll : scope, i, chain[i]});
  }
  return links;
}

std::optional<size_t> group_for(const Parameter& parameter, std::span<const Value> groups,
                                const Settings& args) {
  const auto fits = [&](size_t position, const auto& has_trait, bool is_needed) {
    return has_trait(groups[position]) == (is_needed && std::ranges::any_of(groups, has_trait));
  };
  const auto is_for_experts = [](Value group) { return has_flag(group, "is_expert_parallel"); };
  const auto is_for_indexer = [](Value group) { return has_flag(group, "is_dsa_indexer"); };
  const auto is_for_vocabulary = [&](Value group) { return has_decoupled_rate(group, args); };
  const std::string& name = parameter.name;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (groups.size() == 1 ||
        (has_matching_decay(parameter, groups, i, args) &&
         fits(i, is_for_indexer, contains(name, ".indexer.")) &&
         fits(i, is_for_experts, is_of_experts(name)) &&
         fits(i, is_for_vocabulary, is_word_embedding(name) || is_output_layer(name)))) {
      return i;
    }
  }
  return std::nullopt;
}

void add_groups(Checkpoint& checkpoint, std::span<const ChainLink> links,
                const std::shared_ptr<const Arena>& owner) {
  const auto arena = std::make_shared<Arena>();
  arena->keep(owner);
  std::vector<OptimizerGroup>& groups = checkpoint.optimizer.emplace().groups;
  std::vector<Value> saved;
  for (const ChainLink& link : links) {
    std::ranges::copy(link.groups(), std::back_inserter(saved));
    if (const auto scaler = link.saved.find("grad_scaler"))
      checkpoint.set_extra("grad_scaler", {owner, *scaler});
  }
  for (const Value group : saved) groups.push_back({{arena, arena->without(group, "params")}});

  const Settings args = args_of(checkpoint);
  for (Parameter& parameter : checkpoint.parameters) {
    if (parameter.optimizer_name.empty()) continue;
    const std::optional<size_t> group = group_for(parameter, saved, args);
    if (!group) throw Malformed("none of the optimizer's groups is for '{}'", parameter.name);
    parameter.kind = Parameter::Kind::kTrainable;
    groups[*group].members.push_back(parameter.name);
    // The fused optimizers and the distributed one count steps for a whole group.
    const Value step = saved[*group].get("step");
    if (!step.is_none() && !parameter.slots.empty() && !find_slot(parameter, "step"))
      parameter.slots.push_back({"step", step_tensor(step.real())});
  }
}

void regroup_experts(Checkpoint& checkpoint, bool are_apart) {
  constexpr std::string_view kFlag = "is_expert_parallel";
  std::vector<OptimizerGroup>& groups = checkpoint.optimizer.value().groups;
  const auto is_for_experts = [&](const OptimizerGroup& one) {
    return has_flag(one.settings.root, kFlag);
  };
  if (std::ranges::any_of(groups, is_for_experts) == are_apart) return;
  const auto arena = std::make_shared<Arena>();
  if (are_apart) {
    std::vector<OptimizerGroup> of_experts;
    for (OptimizerGroup& group : groups) {
      OptimizerGroup own{
          {arena, arena->with(arena->retain(group.settings), kFlag, Arena::boolean(true))}};
      std::ranges::copy_if(group.members, std::back_inserter(own.members), is_of_experts);
      std::erase_if(group.members, is_of_experts);
      if (!own.members.empty()) of_experts.push_back(std::move(own));
    }
    append(groups, std::move(of_experts));
    return;
  }
  std::erase_if(groups, is_for_experts);
  const auto saved = mapped(groups, [](const OptimizerGroup& one) { return one.settings.root; });
  const Settings args = args_of(checkpoint);
  for (const Parameter& parameter : checkpoint.parameters) {
    if (parameter.optimizer_name.empty() || !is_of_experts(parameter.name)) continue;
    const std::optional<size_t> group = group_for(parameter, saved, args);
    if (!group) throw Malformed("none of the optimizer's groups is for '{}'", parameter.name);
    groups[*group].members.push_back(parameter.optimizer_name);
  }
}

std::vector<std::pair<Scope, std::vector<const OptimizerGroup*>>> chain_of(
    const Optimizer& optimizer) {
  std::vector<const OptimizerGroup*> dense;
  std::vector<const OptimizerGroup*> experts;
  for (const OptimizerGroup& group : optimizer.groups)
    (has_flag(group.settings.root, "is_expert_parallel") ? experts : dense).push_back(&group);
  if (experts.empty()) return {{Scope::kAll, dense}};
  return {{Scope::kDense, dense}, {Scope::kExperts, experts}};
}

Value groups_value(const Checkpoint& checkpoint, std::span<const OptimizerGroup* const> groups,
                   Arena& arena) {
  const Value list = arena.list();
  for (const OptimizerGroup* group : groups) arena.append(list, arena.retain(group->settings));
  const Value optimizer = arena.dict({{"optimizer", arena.dict({{"param_groups", list}})}});
  add_grad_scaler(checkpoint, arena, optimizer);
  return optimizer;
}

void add_grad_scaler(const Checkpoint& checkpoint, Arena& arena, Value optimizer) {
  if (const std::optional<Document> scaler = checkpoint.extra("grad_scaler"))
    arena.insert(optimizer, "grad_scaler", arena.retain(*scaler));
}

}  // namespace reshard
