// What Megatron's optimizers have in common, whatever the format.
//
// A run has one optimizer, or with expert parallelism a chain of two: the second has the experts.
// Its groups are told apart by their flags, and their state has no names.
#pragma once

#include "formats/megatron/shares.h"
#include "state/assemble.h"

namespace reshard {

/// Which parameters one optimizer of the chain trains.
enum class Scope : uint8_t { kAll, kDense, kExperts };

bool is_in(Scope scope, const Parameter& parameter);

/// One optimizer of a saved chain.
struct ChainLink {
  Scope scope = Scope::kAll;
  size_t position = 0;
  Value saved;

  /// torch.optim's own state dict, which mixed precision wraps.
  Value inner() const { return saved.find("optimizer").value_or(saved); }
  std::span<const Value> groups() const { return inner().at("param_groups").items(); }
};

/// The optimizers in a saved value, which is one optimizer, a list, or a dict by position. Entries
/// that are None are left out.
std::vector<ChainLink> links_in(Value saved);

/// The position of the group that Megatron would put the parameter in, if any fits.
std::optional<size_t> group_for(const Parameter& parameter, std::span<const Value> groups,
                                const Settings& args);

/// Gives the checkpoint the groups and the loss scale, once its parameters have their state.
void add_groups(Checkpoint& checkpoint, std::span<const ChainLink> links,
                const std::shared_ptr<const Arena>& owner);

/// Gives the experts groups of their own, or with `are_apart` false puts them into the others.
/// Megatron keeps them apart if they lie on other ranks than the dense parameters do.
void regroup_experts(Checkpoint& checkpoint, bool are_apart);

/// The groups to write for each optimizer of the chain.
std::vector<std::pair<Scope, std::vector<const OptimizerGroup*>>> chain_of(
    const Optimizer& optimizer);

/// An optimizer without its state: {optimizer: {param_groups}, grad_scaler}.
Value groups_value(const Checkpoint& checkpoint, std::span<const OptimizerGroup* const> groups,
                   Arena& arena);

/// Adds the loss scale to an optimizer that is being written.
void add_grad_scaler(const Checkpoint& checkpoint, Arena& arena, Value optimizer);

}  // namespace reshard
