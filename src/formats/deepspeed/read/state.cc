#include <algorithm>
#include <map>

#include "engine/read/gather.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/float32.h"
#include "formats/deepspeed/partition.h"
#include "formats/deepspeed/read/read.h"
#include "formats/deepspeed/unknown_layout.h"
#include "state/optimizer_tree.h"

namespace reshard::deepspeed {
namespace {

constexpr const char* kMaster = "the master weights";

/// What one data-parallel rank has for one flat tensor.
struct FlatState {
  std::string file;
  std::vector<NamedTensor> slices;
  std::vector<NamedTensor> scalars;
};

Value inner_optimizer(Value saved) {
  return saved.at(saved.find("fp32_flat_groups") ? "optimizer_state_dict" : "base_optimizer_state");
}

/// The slots of one flat tensor. With elastic_checkpoint, `inner` is just a list of those.
Value state_of(Value inner, size_t flat) {
  if (inner.is_sequence()) return inner.at(flat);
  for (const auto& [key, state] : inner.at("state").pairs()) {
    if (std::cmp_equal(key.integer(), flat)) return state;
  }
  return {};
}

std::vector<FlatState> states_in(TorchFile& file, Value saved, bool is_stage3, bool is_zenflow) {
  std::vector<FlatState> states;
  for (const Value master :
       saved.at(is_stage3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups").items()) {
    FlatState state{file.name(), {{kMaster, file.tensor(master, kMaster)}}};
    for (const auto& [key, value] : state_of(inner_optimizer(saved), states.size()).fields()) {
      // With overlap_step, ZenFlow has lists of moments. Its state is refused as a whole.
      if (value.is_none() || (is_zenflow && value.is_sequence())) continue;
      const std::optional<Tensor> number = scalar_of(value);
      const Tensor tensor = number ? *number : file.tensor(value, key.text());
      const bool is_scalar = tensor.rank() == 0 || (key.is_string("step") && tensor.numel() == 1);
      (is_scalar ? state.scalars : state.slices)
          .push_back({std::string(key.text()), is_scalar ? tensor.reshape({}) : tensor});
    }
    // With elastic_checkpoint, this is all that is saved of a step that the groups count.
    const std::optional<Tensor> step = scalar_of(saved.get("base_optimizer_state_step"));
    if (step && state.scalars.empty() && state.slices.size() > 1)
      state.scalars.push_back({"step", *step});
    states.push_back(std::move(state));
  }
  return states;
}

/// Compares the step and the slots of two ranks, since nothing else shows a file of another save.
void require_same_step(const FlatState& own, const FlatState& first) {
  const auto steps_in = [](const FlatState& state) {
    const auto step = std::ranges::find(state.scalars, "step", &NamedTensor::name);
    return step == state.scalars.end() ? 0 : read_numbers(step->tensor)[0];
  };
  if (steps_in(own) != steps_in(first)) {
    throw damaged("{}: its step is {}, but that of {} is {}", own.file, steps_in(own), first.file,
                  steps_in(first))
        .with_cause(Cause::kMixedSaves);
  }
  if (!std::ranges::equal(own.slices, first.slices, {}, &NamedTensor::name, &NamedTensor::name))
    throw damaged("{}: it has other slots than {}", own.file, first.file)
        .with_cause(Cause::kMixedSaves);
}

/// Compares the steps of two ranks whose optimizer counts them in its groups.
void require_same_group_steps(Value saved, Value first) {
  const auto steps_in = [](Value state) {
    Dims steps;
    for (const Value group : items_if_any(inner_optimizer(state).get("param_groups"))) {
      if (group.get("step").is(Value::Kind::kInteger)) steps.push_back(group.at("step").integer());
    }
    return steps;
  };
  if (steps_in(saved) != steps_in(first)) {
    throw Malformed("its groups are at the steps {}, but those of the first rank at {}",
                    to_string(steps_in(saved)), to_string(steps_in(first)));
  }
}

std::vector<Parameter> join_flat(std::span<const NamedShape> shapes, const Dims& gaps,
                                 std::span<const FlatState* const> states, bool is_stage3) {
  std::vector<Parameter> parameters;
  Dims numels;
  for (const auto& [name, shape] : shapes) {
    parameters.push_back(
        {.optimizer_name = name, .kind = Parameter::Kind::kTrainable, .slots = states[0]->scalars});
    numels.push_back(numel_of(shape));
  }
  const Partition partition(numels, gaps, std::ssize(states), is_stage3);
  for (const FlatState* state : states) require_same_step(*state, *states[0]);
  for (size_t slot = 0; slot < states[0]->slices.size(); ++slot) {
    const std::string& what = states[0]->slices[slot].name;
    // Muon keeps whole matrices, on each rank that has a part of them.
    const auto is_too_long = [&](const FlatState* state) {
      return state->slices[slot].tensor.numel() > partition.slice_numel();
    };
    if (what == "momentum_buffer" && std::ranges::any_of(states, is_too_long)) {
      const Error problem =
          unsupported(
              "{}: its {} is not cut as the master weights are, and Muon's state cannot be read",
              states[0]->file, what)
              .with_cause(Cause::kUnreadableOptimizer);
      for (Parameter& one : parameters)
        one.slots.push_back(
            {what, Tensor::unreadable(DType::kFloat32, one.master.value().shape(), problem)});
      continue;
    }
    std::vector<Tensor> slices;
    for (const FlatState* state : states) {
      const int64_t least = partition.used_numel(std::ssize(slices));
      const Tensor& slice = slices.emplace_back(state->slices[slot].tensor);
      if (slice.rank() != 1 || slice.numel() < least || slice.numel() > partition.slice_numel()) {
        throw damaged("{}: its slice of {} is {}, but param_shapes implies {} elements",
                      state->file, what, slice.describe(), partition.slice_numel())
            .with_cause(Cause::kMixedSaves);
      }
    }
    const std::vector<Tensor> flats = partition.join(slices);
    for (size_t i = 0; i < flats.size(); ++i) {
      Tensor whole = flats[i].reshape(shapes[i].shape);
      if (slot == 0) {
        parameters[i].master = std::move(whole);
      } else {
        parameters[i].slots.push_back({what, std::move(whole)});
      }
    }
  }
  return parameters;
}

/// Gives experts their global numbers. param_shapes counts from zero on every expert rank.
class ExpertNumbers {
 public:
  explicit ExpertNumbers(const std::vector<std::vector<NamedShape>>& layout) {
    for (const std::vector<NamedShape>& flat : layout) {
      for (const NamedShape& entry : flat) {
        if (const auto expert = moe_expert_in(entry.name))
          on_each_rank_[expert->prefix] =
              std::max(on_each_rank_[expert->prefix], expert->number + 1);
      }
    }
  }

  std::string global_name(const std::string& name, int64_t expert_rank) const {
    const std::optional<Numbered> expert = moe_expert_in(name);
    return expert ? expert->with(expert->number + (expert_rank * on_each_rank_.at(expert->prefix)))
                  : name;
  }

 private:
  std::map<std::string, int64_t> on_each_rank_;
};

Value entry_for(Value list_or_one, size_t flat) {
  return list_or_one.is_sequence() ? list_or_one.at(flat) : list_or_one;
}

/// A list with a group for each flat tensor and no settings.
Document blank_groups(size_t flats) {
  const auto arena = std::make_shared<Arena>();
  const Value groups = arena->list();
  for (size_t i = 0; i < flats; ++i)
    arena->append(groups, arena->dict({{"params", arena->integers({static_cast<int64_t>(i)})}}));
  return {arena, groups};
}

/// Reads the state of each flat tensor from each data-parallel rank's file.
std::vector<std::vector<FlatState>> read_files(const TagFolder& tag, int64_t model_rank,
                                               int64_t ranks, size_t flats, Checkpoint& rank) {
  std::vector<std::vector<FlatState>> states;
  const bool is_zenflow = zenflow_in(model_file_of(rank)).has_value();
  Prefetcher<TorchFile> files(tag.path().context(), ranks, [&](size_t data_rank) {
    return TorchFile(tag.optimizer_file(model_rank, static_cast<int64_t>(data_rank)));
  });
  for (int64_t data_rank = 0; data_rank < ranks; ++data_rank) {
    TorchFile file = files.next();
    reading(file.name(), [&] {
      const Value saved = file.root().at("optimizer_state_dict");
      if (saved.find("ds_zero_partition_groups"))
        throw unsupported(
            "{}: it was saved with AutoEP (ds_zero_partition_groups), which cannot be read",
            file.name());
      look_for_unknown_keys(file, rank);
      if (data_rank == 0) {
        rank.templates[kOptimizerTemplate] = file.keep(saved);
      } else {
        require_same_group_steps(saved, rank.templates.at(kOptimizerTemplate).root);
      }
      if (states.emplace_back(states_in(file, saved, tag.is_stage3(), is_zenflow)).size() != flats)
        throw Malformed("it has {} flat tensors, but param_shapes lists {}", states.back().size(),
                        flats);
    });
  }
  return states;
}

std::vector<Parameter> join_files(const TagFolder& tag, int64_t model_rank, Checkpoint& rank) {
  const Settings model_file = model_file_of(rank);
  const int64_t ranks = partition_ranks(model_file);
  const std::vector<std::vector<NamedShape>> layout = flat_layout(model_file);
  const std::vector<std::vector<FlatState>> states =
      read_files(tag, model_rank, ranks, layout.size(), rank);

  const Document& saved = rank.templates.at(kOptimizerTemplate);
  const Value inner = inner_optimizer(saved.root);
  const Document groups = inner.is_sequence() ? blank_groups(layout.size())
                                              : Document{saved.arena, inner.at("param_groups")};
  rank.optimizer =
      groups_for(groups, model_file, !tag.is_stage3() && saved.root.find("zero_stage"));

  const ExpertNumbers numbers(layout);
  std::vector<Parameter> parameters;
  for (size_t flat = 0; flat < layout.size(); ++flat) {
    const int64_t slices = entry_for(saved.root.at("partition_count"), flat).integer();
    const int64_t expert_ranks = tag.is_stage3() ? 1 : expert_ranks_of(groups.root.at(flat));
    if (ranks % expert_ranks != 0 || slices != ranks / expert_ranks) {
      throw unsupported("{}: its partition_count is {}, but dp_world_size is {}",
                        states[0][flat].file, slices, ranks)
          .with_cause(Cause::kMixedSaves);
    }
    const Value gaps = entry_for(saved.root.get("param_alignment_paddings"), flat);
    for (int64_t expert_rank = 0; expert_rank < expert_ranks; ++expert_rank) {
      std::vector<const FlatState*> own;
      for (int64_t slice = 0; slice < slices; ++slice)
        own.push_back(
            &states[rank_with_slice(model_file, expert_rank, expert_ranks, slice, slices)][flat]);
      for (Parameter& parameter :
           join_flat(layout[flat], gaps.is_none() ? Dims() : gaps.dims(), own, tag.is_stage3())) {
        parameter.optimizer_name = numbers.global_name(parameter.optimizer_name, expert_rank);
        parameters.push_back(std::move(parameter));
      }
    }
  }
  return parameters;
}

}  // namespace

std::vector<Parameter> read_zero_state(const TagFolder& tag, int64_t model_rank, Checkpoint& rank) {
  try {
    return reading(rank.origin.path, [&] { return join_files(tag, model_rank, rank); });
  } catch (const Error&) {
    // What looks like damage may be a new layout that an unknown key announces.
    if (const std::optional<Error> unknown = unknown_key_in(rank)) throw Error(*unknown);
    throw;
  }
}

Optimizer groups_for(const Document& param_groups, const Settings& model_file,
                     bool obeys_round_robin) {
  const std::vector<std::vector<NamedShape>> layout = flat_layout(model_file);
  const ExpertNumbers numbers(layout);
  const int64_t ranks = model_file.required_count("dp_world_size");
  const bool is_round_robin =
      obeys_round_robin && zero_config(model_file).is_set("round_robin_gradients");
  const auto arena = std::make_shared<Arena>();
  Optimizer optimizer;
  for (const Value group : arena->retain(param_groups).items()) {
    std::vector<std::string> names;
    for (const int64_t flat : group.at("params").dims()) {
      if (flat < 0 || flat >= std::ssize(layout))
        throw Malformed("param_shapes has no flat tensor {}", flat);
      for (const NamedShape& entry : layout[flat]) names.push_back(entry.name);
    }
    const int64_t expert_ranks = expert_ranks_of(group);
    if (ranks % expert_ranks != 0)
      throw Malformed("{} ranks cannot form expert groups of {}", ranks, expert_ranks);
    if (is_round_robin) {
      const std::vector<std::string> in_flat_order = names;
      const std::vector<size_t> order = round_robin_order(names.size(), ranks / expert_ranks);
      for (size_t place = 0; place < order.size(); ++place)
        names[order[place]] = in_flat_order[place];
    }
    OptimizerGroup& own =
        optimizer.groups.emplace_back(OptimizerGroup{{arena, arena->without(group, "params")}});
    for (int64_t expert_rank = 0; expert_rank < expert_ranks; ++expert_rank) {
      for (const std::string& name : names)
        own.members.push_back(numbers.global_name(name, expert_rank));
    }
  }
  return optimizer;
}

std::vector<OptimizerGroup> bare_groups_of(const Checkpoint& save) {
  const Settings model_file = model_file_of(save);
  if (!model_file.has("param_shapes") || is_pipeline(model_file) || model_file.has("num_experts"))
    return {};
  // Below stage 3 each flat tensor is a group. Only the optimizer's file knows the sub-groups.
  const bool is_stage3 = zero_config(model_file).number("stage") == 3;
  const Settings inner = template_of(save, kOptimizerTemplate).section("optimizer_state_dict");
  if (is_stage3 && !inner.has("param_groups")) return {};
  std::vector<OptimizerGroup> groups =
      groups_for(is_stage3 ? inner.section("param_groups").document()
                           : blank_groups(model_file.get("param_shapes").items().size()),
                 model_file, !is_stage3 && !picks_bf16_optimizer(model_file.section("ds_config")))
          .groups;
  if (restore_group_order(groups, model_file)) return {};
  for (OptimizerGroup& group : groups) group.settings = {};
  return groups;
}

}  // namespace reshard::deepspeed
