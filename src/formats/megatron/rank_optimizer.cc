#include "formats/megatron/rank_optimizer.h"

#include <map>
#include <unordered_set>

#include "base/text.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/masters.h"
#include "models/megatron/args.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"

namespace reshard {
namespace {

Error unplaceable(const TorchFile& file, std::string_view problem) {
  return ambiguous("{}: the optimizer {}, so its state, which has no names, cannot be placed",
                   file.name(), problem)
      .with_cause(Cause::kUnreadableOptimizer);
}

Tensor in_shape_of(TorchFile& file, const Parameter& parameter, Value value) {
  Tensor tensor = file.tensor(value, parameter.name);
  if (tensor.rank() == 0 || tensor.shape() == shape_of(parameter)) return tensor;
  throw unplaceable(
      file, formatted("has {} in the place of '{}', which has the shape {}", tensor.describe(),
                      parameter.name, to_string(shape_of(parameter))));
}

/// `states` are keyed by the positions that the group lists.
void read_group(TorchFile& file, const ChainLink& link, size_t group,
                std::span<Parameter* const> members, std::map<int64_t, Value>& states) {
  const Dims numbers = link.groups()[group].at("params").dims();
  if (numbers.size() != members.size()) {
    throw unplaceable(file,
                      formatted("has {} in group {}, where the model has {}",
                                counted(std::ssize(numbers), "parameter"), group, members.size()));
  }
  const Value masters =
      link.saved.find("fp32_from_fp16_params").value_or(link.saved.get("fp32_from_fp16"));
  size_t next_master = 0;
  for (size_t i = 0; i < members.size(); ++i) {
    Parameter& parameter = *members[i];
    parameter.optimizer_name = parameter.name;
    if (parameter.weight && is_narrow_float(*parameter.weight)) {
      if (masters.is_none() || next_master == masters.at(group).items().size())
        throw unplaceable(file, formatted("has no master weights for '{}'", parameter.name));
      parameter.master = in_shape_of(file, parameter, masters.at(group).at(next_master++));
    }
    for (const auto& [slot, value] : states[numbers[i]].fields()) {
      if (const std::optional<Tensor> number = scalar_of(value)) {
        parameter.slots.push_back({std::string(slot.text()), *number});
      } else if (!value.is_none()) {
        parameter.slots.push_back({std::string(slot.text()), in_shape_of(file, parameter, value)});
      }
    }
    check_against_master(parameter, file.name());
  }
}

/// The state of one parameter. `has_own_step` is false if its group counts the steps.
Value slots_value(const Parameter& parameter, bool has_own_step, TorchSaver& saver) {
  const Value slots = saver.arena().dict();
  for (const auto& [slot, tensor] : parameter.slots) {
    if (slot == "step" && !has_own_step) continue;
    // torch adds to each step in place, so two may not share a storage.
    const Tensor own = tensor.rank() == 0 ? tensor.reshape({1}).reshape({}) : tensor;
    saver.arena().insert(slots, slot, saver.value_of(own, slot_name(parameter.name, slot)));
  }
  return slots;
}

/// The plain optimizer of one rank. It numbers the parameters group by group, as torch.optim does.
Value plain_value(const Checkpoint& checkpoint, std::span<const OptimizerGroup* const> groups,
                  const Chunks& chunks, TorchSaver& saver) {
  Arena& arena = saver.arena();
  const Value inner = arena.dict({{"state", arena.dict()}, {"param_groups", arena.list()}});
  const Value outer = arena.dict({{"optimizer", inner}, {"fp32_from_fp16_params", arena.list()}});
  int64_t next = 0;
  for (const OptimizerGroup* group : groups) {
    const std::unordered_set<std::string> names(group->members.begin(), group->members.end());
    const Value settings = arena.retain(group->settings);
    const Value numbers = arena.list();
    const Value masters = arena.list();
    for (const std::vector<Parameter>& chunk : chunks) {
      for (const Parameter& one : chunk) {
        if (!names.contains(one.optimizer_name)) continue;
        const Value number = arena.integer(next++);
        arena.append(numbers, number);
        if (one.master) arena.append(masters, saver.value_of(*one.master, one.name));
        if (!one.slots.empty())
          arena.insert(inner.at("state"), number, slots_value(one, !settings.find("step"), saver));
      }
    }
    arena.append(inner.at("param_groups"), arena.with(settings, "params", numbers));
    arena.append(outer.at("fp32_from_fp16_params"), masters);
  }
  add_grad_scaler(checkpoint, arena, outer);
  return checkpoint.master_weights().empty() ? inner : outer;
}

Value one_or_list(Arena& arena, std::span<const Value> chain) {
  return chain.size() == 1 ? chain[0] : arena.list(chain);
}

Value key_of(const FlatBuffer& buffer, const Checkpoint& checkpoint, Arena& arena) {
  if (checkpoint_version_of(checkpoint) >= kTextKeysVersion)
    return arena.string(formatted("param_torch:{}", name_of(buffer.dtype())));
  const DType gradients = args_of(checkpoint).is_set("accumulate_allreduce_grads_in_fp32")
                              ? DType::kFloat32
                              : buffer.dtype();
  return arena.tuple(
      {arena.global("torch", name_of(buffer.dtype())), arena.global("torch", name_of(gradients))});
}

Value buffer_value(const FlatBuffer& buffer, const Checkpoint& checkpoint, TorchSaver& saver) {
  if (args_of(checkpoint).is_set("overlap_grad_reduce") && !buffer.is_same_in_any_buckets()) {
    throw ambiguous("with overlap_grad_reduce, the optimizer's layout depends on the new job")
        .with_hint(
            message("pass {}, or {}", option::kTo("megatron-dist"), option::kOptimizer(false)));
  }
  Arena& arena = saver.arena();
  const Value flats = arena.dict();
  for (const auto& [slot, flat] : buffer.collect())
    arena.insert(flats, slot, saver.value_of(flat, slot));
  arena.insert(flats, "numel_unpadded", arena.integer(buffer.numel()));
  const Value by_dtype = arena.dict();
  arena.insert(by_dtype, key_of(buffer, checkpoint, arena), flats);
  return by_dtype;
}

}  // namespace

void read_plain_optimizer(TorchFile& file, const Settings& args, Chunks& chunks) {
  for (const ChainLink& link : links_in(file.root().at("optimizer"))) {
    std::map<int64_t, Value> states;
    for (const auto& [key, slots] : link.inner().at("state").pairs()) {
      if (key.is(Value::Kind::kInteger)) states.emplace(key.integer(), slots);
    }
    // The state has no names, so the parameters are sorted into groups as Megatron sorts them.
    std::vector<std::vector<Parameter*>> members(link.groups().size());
    for (std::vector<Parameter>& chunk : chunks) {
      for (Parameter& parameter : chunk) {
        if (!is_in(link.scope, parameter)) continue;
        const std::optional<size_t> group = group_for(parameter, link.groups(), args);
        if (!group) throw unplaceable(file, formatted("has no group for '{}'", parameter.name));
        members[*group].push_back(&parameter);
      }
    }
    for (size_t group = 0; group < members.size(); ++group)
      read_group(file, link, group, members[group], states);
  }
}

void read_buffers(TorchFile& file, const Settings& args, EmbeddingRepeat repeat, Chunks& chunks) {
  if (!quantizing_setting(args).empty()) {
    throw unsupported("{}: the buffers of a job with {} can be read only from torch_dist",
                      file.name(), quantizing_setting(args))
        .with_cause(Cause::kUnreadableOptimizer);
  }
  for (const ChainLink& link : links_in(file.root())) {
    std::vector<Value> saved;
    for (const auto& [key, by_dtype] : link.saved.pairs()) {
      if (key.is(Value::Kind::kInteger) && by_dtype.pairs().size() == 1)
        saved.push_back(by_dtype.pairs()[0].value);
    }
    const std::vector<FlatBuffer> buffers = FlatBuffer::of(chunks, link.scope, repeat);
    if (saved.size() != buffers.size()) {
      throw ambiguous("{}: it has {}, where the model needs {}", file.name(),
                      counted(std::ssize(saved), "buffer"), buffers.size())
          .with_cause(Cause::kUnreadableOptimizer);
    }
    for (size_t i = 0; i < saved.size(); ++i)
      buffers[i].assign(file.tensors_in(saved[i]), args, file.name());
  }
}

Value optimizer_value(const Checkpoint& checkpoint, const Chunks& chunks, TorchSaver& saver) {
  Arena& arena = saver.arena();
  std::vector<Value> chain;
  for (const auto& [scope, groups] : chain_of(checkpoint.optimizer.value())) {
    chain.push_back(args_of(checkpoint).is_set("use_distributed_optimizer")
                        ? groups_value(checkpoint, groups, arena)
                        : plain_value(checkpoint, groups, chunks, saver));
  }
  return one_or_list(arena, chain);
}

Value buffers_value(const Checkpoint& checkpoint, const Grid::Rank& rank, EmbeddingRepeat repeat,
                    Chunks& chunks, TorchSaver& saver) {
  Arena& arena = saver.arena();
  std::vector<Value> chain;
  for (const auto& [scope, groups] : chain_of(checkpoint.optimizer.value())) {
    Value& saved = chain.emplace_back();
    if (!(scope == Scope::kExperts ? rank.is_first_with_experts : rank.is_first_with_dense))
      continue;
    saved = arena.dict({{"buckets_coalesced", Arena::boolean(true)}});
    int64_t number = 0;
    for (const FlatBuffer& buffer : FlatBuffer::of(chunks, scope, repeat))
      arena.insert(saved, arena.integer(number++), buffer_value(buffer, checkpoint, saver));
  }
  return one_or_list(arena, chain);
}

}  // namespace reshard
