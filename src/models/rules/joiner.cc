#include "models/rules/joiner.h"

#include <algorithm>

#include "base/text.h"
#include "engine/read/replicas.h"

namespace reshard {

void Joiner::add(Parameter share, int64_t part, int64_t parts, const std::string& where) {
  const auto [position, is_new] = positions_.emplace(share.name, shares_.size());
  if (is_new) shares_.push_back({share, parts});
  Shares& shares = shares_[position->second];
  if (shares.first.optimizer_name.empty() && !share.optimizer_name.empty()) shares.first = share;
  if (share.weight) shares.weights.push_back({part, *share.weight, where});
  if (share.master) shares.masters.push_back({part, *share.master, where});
  for (auto& [slot, tensor] : share.slots)
    shares.slots[slot].push_back({part, std::move(tensor), where});
}

std::vector<Parameter> Joiner::samples() const { return mapped(shares_, &Shares::first); }

void Joiner::join_into(Checkpoint& checkpoint, std::span<const Rule> rules) {
  for (Shares& shares : shares_) {
    Parameter whole = shares.first;
    const Rule* rule = find_rule(rules, whole.name);
    if (shares.parts > 1) checkpoint.origin.was_joined_by_rules = true;
    // A weight speaks for its slots, which may well be all zeros.
    const ReplicaEvidence evidence{
        whole.name, shares.parts > 1 ? (whole.weight ? whole.weight : whole.master) : std::nullopt};
    const auto joined = [&](std::vector<Held>& held) {
      return reading(formatted("{}: '{}'", checkpoint.origin.path, whole.name),
                     [&] { return join(evidence, std::move(held), shares.parts, rule); });
    };
    if (!shares.weights.empty()) whole.weight = joined(shares.weights);
    if (!shares.masters.empty()) whole.master = joined(shares.masters);
    for (auto& [slot, tensor] : whole.slots) tensor = joined(shares.slots.at(slot));
    checkpoint.parameters.push_back(std::move(whole));
  }
}

Tensor Joiner::join(const ReplicaEvidence& evidence, std::vector<Held> held, int64_t parts,
                    const Rule* rule) {
  auto identities = mapped(held, [](const Held& one) { return one.tensor.identity(); });
  std::pair key(rule, std::move(identities));
  if (const auto known = joined_.find(key); known != joined_.end()) return known->second;

  std::ranges::stable_sort(held, {}, &Held::part);
  const bool is_scalar = held[0].tensor.rank() == 0;
  const Tensor whole = rule == nullptr && !is_scalar
                           ? if_all_equal(evidence, std::move(held))
                           : join_by_cut(held, parts, is_scalar ? Cut() : rule->cut);
  return joined_.emplace(std::move(key), whole).first->second;
}

Tensor Joiner::join_by_cut(std::span<const Held> held, int64_t parts, const Cut& cut) {
  std::vector<Tensor> pieces;
  for (auto first = held.begin(); first != held.end();) {
    std::vector<Replica> copies;
    auto next = std::next(first);
    for (; next != held.end() && (!cut.axis || next->part == first->part); ++next)
      copies.push_back({first->tensor, next->tensor, first->where, next->where});
    pieces.push_back(first->tensor.with_replicas(std::move(copies)));
    first = next;
  }
  if (cut.axis && std::ssize(pieces) != parts) {
    throw Malformed("only {} of {} ranks have a part of it, as {} does", pieces.size(), parts,
                    held[0].where);
  }
  return cut.join(pieces);
}

/// Gives the tensor that all ranks hold. If they differ, they may be parts and not copies, so no
/// option lets the user take the first one.
Tensor Joiner::if_all_equal(const ReplicaEvidence& evidence, std::vector<Held> held) {
  const auto hint = [] {
    return message(
        "pass {} with a file, starting from what `inspect` gives with {}, or leave it out with {}",
        option::kRules, option::kWithRules(true), option::kExclude);
  };
  Tensor first = held[0].tensor;
  if (held.size() == 1) return first;
  return Tensor::deferred(first.dtype(), first.shape(), [hint, evidence, all = std::move(held)] {
    for (const Held& other : all) {
      if (are_identical(all[0].tensor, other.tensor)) continue;
      throw ambiguous("'{}' differs between {} and {}, and no rule says how its parts join",
                      evidence.name, all[0].where, other.where)
          .with_hint(hint());
    }
    if (evidence.share && is_repetitive(*evidence.share)) {
      throw ambiguous(
          "{}: all ranks have the same constant for '{}', and no rule says whether that is all of "
          "it or a part",
          all[0].where, evidence.name)
          .with_hint(hint());
    }
    return all[0].tensor;
  });
}

}  // namespace reshard
