// verl's checkpoint of an FSDP2 job. Each rank loads three files of its own with torch.load, and
// hands them to load_state_dict of its model, its optimizer and its scheduler.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "containers/json.h"
#include "engine/read/replicas.h"
#include "formats/fsdp/bitsandbytes.h"
#include "formats/fsdp/driver.h"
#include "formats/fsdp/dtensors.h"
#include "formats/fsdp/saves.h"
#include "models/adapter_base.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/scheduler.h"
#include "state/tied_head.h"
#include "state/training_tree.h"
#include "transforms/for_target.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

using ParameterKind = Parameter::Kind;

/// A tree that all ranks save, and the tensors in it of which each has only its rows.
struct ShardedTree {
  StateDict leaves;
  std::unordered_set<const void*> sharded;
};

/// Whether a tensor is a buffer, for a source that does not tell. The job refuses a wrong guess.
bool looks_like_a_buffer(const Parameter& one, bool has_optimizer) {
  const std::string leaf = one.name.substr(one.name.rfind('.') + 1);
  if (!is_floating(one.weight.value().dtype()) || one.weight->rank() == 0) return true;
  if (has_optimizer) return !is_one_of(leaf, {"weight", "bias"});
  return is_one_of(
      leaf, {"running_mean", "running_var", "inv_freq", "e_score_correction_bias", "expert_bias"});
}

/// FSDP2 shards each parameter, and leaves each buffer whole.
void settle_kinds(Checkpoint& model, const WriteOptions& options, Notes& notes) {
  const auto knows_buffers = [](const Checkpoint& one) {
    return one.origin.format == kFsdpRanksFormat;
  };
  std::unordered_map<std::string, bool> is_buffer_in_job;
  if (options.like && knows_buffers(*options.like)) {
    for (const Parameter& one : options.like->parameters)
      is_buffer_in_job.emplace(one.name, one.kind == ParameterKind::kBuffer);
  }
  std::vector<std::string> buffers;
  for (Parameter& one : model.parameters) {
    if (!one.weight) continue;
    if (is_buffer_in_job.contains(one.name)) {
      one.kind = is_buffer_in_job.at(one.name) ? ParameterKind::kBuffer : ParameterKind::kTrainable;
    } else if (one.kind == ParameterKind::kUnknown && one.optimizer_name.empty() &&
               !knows_buffers(model) &&
               looks_like_a_buffer(one, model.optimizer && model.optimizer->has_names)) {
      one.kind = ParameterKind::kBuffer;
      buffers.push_back(one.name);
    }
  }
  notes.list(message("took these as buffers; if one is a parameter, pass {} with a save of the job",
                     option::kLike),
             buffers);
}

/// Makes a tied weight one Tensor again, where the source has stored it under each name.
void tie_equal_copies(Checkpoint& model) {
  for (Parameter& copy : model.parameters) {
    if (!copy.weight || !copy.optimizer_name.empty() || !may_be_tied(copy.name)) continue;
    const auto owner = std::ranges::find_if(model.parameters, [&](const Parameter& one) {
      return one.weight && !one.optimizer_name.empty() && may_be_tied(one.name) &&
             are_identical(*one.weight, *copy.weight);
    });
    if (owner != model.parameters.end()) copy.weight = owner->weight;
  }
}

/// verl's optimizer is one group of all parameters, in the model's order, and loads by position.
void follow_model_order(Checkpoint& model, const WriteOptions& options) {
  Optimizer& optimizer = model.optimizer.value();
  const bool follows_job = options.like && options.like->origin.has_model_order;
  if (!optimizer.has_names ||
      (model.origin.format == kFsdpRanksFormat && !follows_job && optimizer.groups.size() > 1))
    return;
  const auto refuse = [&](std::string_view reason) {
    throw ambiguous("{}: {}, and verl loads one group by position", model.origin.path, reason)
        .with_hint(message("pass {} with a save of the new job, or {}", option::kLike,
                           option::kOptimizer(false)));
  };
  if (optimizer.is_flattened || optimizer.groups.empty())
    refuse("it does not record the optimizer's groups");
  if (optimizer.groups.size() > 1 && !follows_job) refuse("its optimizer has several groups");

  std::unordered_map<std::string, size_t> positions;
  for (const Parameter& one : (follows_job ? *options.like : model).parameters)
    positions.emplace(common_adapter_name(plain_name(one.name)), positions.size());
  const auto position_of = [&](const std::string& member) {
    const auto found = positions.find(common_adapter_name(plain_name(member)));
    if (found == positions.end()) refuse(formatted("the model lacks its optimizer's '{}'", member));
    return found->second;
  };
  for (OptimizerGroup& group : optimizer.groups) {
    if (!follows_job && !model.origin.has_model_order &&
        !std::ranges::is_sorted(group.members, {}, position_of))
      refuse("its optimizer lists the parameters in another order than its weights");
    std::ranges::sort(group.members, {}, position_of);
  }
}

/// Gives each name its position in the one group, and the weights that order. Any other optimizer
/// keeps its names, which torch loads as well, and then the result is empty.
std::unordered_map<std::string, size_t> number_parameters(Checkpoint& model) {
  const Optimizer& optimizer = model.optimizer.value();
  std::unordered_map<std::string, size_t> positions;
  if (optimizer.groups.size() != 1 || !optimizer.has_names) return positions;
  for (const std::string& member : optimizer.groups[0].members)
    positions.emplace(member, positions.size());
  std::unordered_set<const void*> weights;
  for (const Parameter& one : model.parameters) {
    if (one.weight && one.kind != ParameterKind::kBuffer) weights.insert(one.weight->identity());
  }
  if (weights.size() != positions.size()) return {};
  std::ranges::stable_sort(model.parameters, {}, [&](const Parameter& one) {
    const auto position = positions.find(one.optimizer_name);
    return position == positions.end() ? positions.size() : position->second;
  });
  return positions;
}

ShardedTree optimizer_of_ranks(Checkpoint& model, const WriteOptions& options) {
  if (model.origin.format != kFsdpRanksFormat) require_named_optimizer(model);
  Optimizer& optimizer = model.optimizer.value();
  follow_model_order(model, options);
  const std::unordered_map<std::string, size_t> positions = number_parameters(model);
  Checkpoint numbered{.parameters = model.parameters, .optimizer = optimizer};
  if (!positions.empty()) {
    numbered.optimizer->has_names = false;
    for (std::string& member : numbered.optimizer->groups[0].members)
      member = std::to_string(positions.at(member));
    for (Parameter& one : numbered.parameters) {
      if (!one.slots.empty()) one.optimizer_name = std::to_string(positions.at(one.optimizer_name));
    }
  }
  ShardedTree tree{optimizer_tree(numbered, {})};
  for (const Leaf& leaf : tree.leaves) {
    if (leaf.tensor() != nullptr && leaf.tensor()->rank() > 0)
      tree.sharded.insert(leaf.tensor()->identity());
  }
  return tree;
}

/// State of another shape than its weight, such as Adafactor's, is not cut by rows.
void require_state_like_weights(const Checkpoint& model) {
  for (const Parameter& one : model.parameters) {
    for (const auto& [slot, tensor] : one.slots) {
      if (one.weight && tensor.rank() > 0 && tensor.shape() != one.weight->shape())
        refuse_optimizer(
            model, formatted("'{}' of '{}' has another shape than its weight", slot, one.name));
    }
  }
}

void add_rank_files(std::string_view stem, ShardedTree shared, const FsdpMesh& mesh,
                    WritePlan& result) {
  const auto tree = std::make_shared<const ShardedTree>(std::move(shared));
  const int64_t ranks = numel_of(mesh.shape);
  result.tensors += count_tensors(tree->leaves);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const auto lay_out = [tree, mesh, rank] {
      TorchSaver saver;
      DTensorSaver dtensors(mesh, rank, saver);
      return saver.lay_out(
          unflatten(tree->leaves, 0, saver.arena(), [&](const Tensor& tensor, const KeyPath& path) {
            return tree->sharded.contains(tensor.identity())
                       ? dtensors.value_of(tensor, dotted(path))
                       : saver.value_of(tensor, dotted(path));
          }));
    };
    result.plan.outputs.push_back({formatted("{}_world_size_{}_rank_{}.pt", stem, ranks, rank),
                                   lay_out().size_bytes(), lay_out});
  }
}

/// verl leaves its own RNG state alone if the file has none, and its scheduler if that is None.
StateDict extra_state_of(const Checkpoint& model, const WriteOptions& options, Notes& notes) {
  StateDict others = other_state(model);
  extract_scheduler(others);
  notes.list("left out, as this format has no place for them", top_keys(others));
  StateDict state = options.with_training_state ? saved_scheduler(model) : StateDict();
  if (state.empty()) state.push_back(Leaf::of_value({}, {}));
  for (Leaf& leaf : state) leaf.path.insert(leaf.path.begin(), {"lr_scheduler"});
  return state;
}

/// verl keeps what describes the model in folders of its own.
void add_verl_side_files(const Checkpoint& model, const WriteOptions& options, WritePlan& result) {
  Checkpoint beside{.side_files = model.side_files, .side_folders = model.side_folders};
  std::erase_if(beside.side_files, [](const Location& file) {
    return is_one_of(file.filename(), {"fsdp_config.json", "scheduler.pt", "scheduler.bin"});
  });
  carry_side_files(beside, options, result);
  for (Output& output : result.plan.outputs) {
    const SideFile kind = kind_of_side_file(output.name);
    if (kind == SideFile::kAdapterConfig) {
      output.name = "lora_adapter/" + output.name;
    } else if (kind != SideFile::kTrainingState && kind != SideFile::kOfFramework) {
      output.name = "huggingface/" + output.name;
    }
  }
  Arena arena;
  const Value job =
      arena.dict({{"FSDP_version", arena.integer(2)}, {"world_size", arena.integer(options.dp)}});
  result.plan.outputs.push_back(
      Output::of_text("fsdp_config.json", to_json(job, JsonStyle::kIndented)));
}

Document sample_dtensor(const Checkpoint& model, const WriteOptions& options) {
  const bool follows_like = options.like && options.like->templates.contains(kDTensorTemplate);
  const auto& templates = (follows_like ? *options.like : model).templates;
  return templates.contains(kDTensorTemplate) ? templates.at(kDTensorTemplate) : Document();
}

}  // namespace

WritePlan write_fsdp_ranks(const Checkpoint& source, const WriteOptions& options) {
  Checkpoint model = source;
  WritePlan result;
  require_shardable_state(model);
  require_state_like_weights(model);
  if (is_adapter(model.weights()) && live_adapters_in(model.weights()).empty()) {
    const Settings config = json_beside(model, "adapter_config.json");
    for (Parameter& one : model.parameters) one.name = live_adapter_name(one.name, config);
  }
  settle_kinds(model, options, result.notes);
  tie_equal_copies(model);
  const FsdpMesh mesh = FsdpMesh::of(options.dp, sample_dtensor(model, options));
  if (mesh.sample.root.is_none()) {
    result.notes.add(
        message("these files are for verl with the strategy fsdp2 under torch 2.13; for another "
                "release, pass {} with a save of the job",
                option::kLike));
  }

  add_verl_side_files(model, options, result);
  add_rank_files("extra_state", {extra_state_of(model, options, result.notes)}, mesh, result);
  if (model.optimizer) add_rank_files("optim", optimizer_of_ranks(model, options), mesh, result);
  ShardedTree weights{model_tree(model, {})};
  for (const Parameter& one : model.parameters) {
    if (one.weight && one.kind != ParameterKind::kBuffer && one.weight->rank() > 0)
      weights.sharded.insert(one.weight->identity());
  }
  add_rank_files("model", std::move(weights), mesh, result);
  return result;
}

}  // namespace reshard
