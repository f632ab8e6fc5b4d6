#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "containers/dcp/write.h"
#include "containers/torch/save.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/optimizer.h"
#include "formats/megatron/stacks.h"
#include "formats/megatron/write/write.h"
#include "models/megatron/sections.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr const char* kMetadataJson =
    R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1, )"
    R"("common_backend": "torch", "common_backend_version": 1})";
constexpr std::string_view kShardingType = "fully_reshardable";

/// Whether a job with these args stacks its layers, if the args tell.
std::optional<bool> stacks_by_args(const Settings& args) {
  if (args.is_set("hetereogenous_dist_checkpoint") ||
      args.is_set("heterogeneous_layers_config_path") || args.is_set("linear_attention_freq") ||
      !hybrid_pattern_in(args).empty())
    return false;
  if (!args.has("moe_layer_freq")) return std::nullopt;
  return args.get("moe_layer_freq").is(Value::Kind::kInteger) && args.count("moe_layer_freq") == 1;
}

/// Whether to stack the layers. Megatron decides that by its arguments, not by whether the layers
/// do differ, and loads only the form that it would save.
bool stacks_layers(const Checkpoint& model, const WriteOptions& options) {
  if (const auto of_job = options.like ? had_stacked_layers(*options.like) : std::nullopt)
    return *of_job;
  if (const auto of_job = options.like ? stacks_by_args(args_of(*options.like)) : std::nullopt)
    return *of_job;
  if (const std::optional<bool> own = had_stacked_layers(model)) return *own;
  if (const std::optional<bool> own = stacks_by_args(args_of(model))) return *own;
  if (has_name_with(model.parameters, ".in_proj.")) return false;
  std::set<int64_t> with_experts;
  for (const Parameter& parameter : model.parameters) {
    const std::optional<Numbered> layer = layer_in(parameter.name);
    if (layer && is_of_experts(parameter.name)) with_experts.insert(layer->number);
  }
  return with_experts.empty() || std::ssize(with_experts) == count_layers(model.parameters);
}

std::string with_dots(const Dims& numbers) {
  const auto texts = mapped(numbers, [&](const int64_t number) { return std::to_string(number); });
  return join(texts, ".");
}

/// The loader asks for an item for each stateful module of each layer and expert.
void add_module_states(const MegatronTarget& target, std::span<const Stack> stacks,
                       StateDict& leaves) {
  const auto arena = std::make_shared<Arena>();
  const Document nothing{arena, arena->list({Value()})};
  std::map<std::string, Leaf> items;
  for (const Leaf& saved : target.model.extras) {
    if (saved.path.size() == 2 && saved.path[0].text == kModuleStates)
      items.emplace(saved.path[1].text, Leaf{{saved.path[1]}, saved.content});
  }
  for (const auto& [parameter, stacked_axes] : stacks) {
    const Dims axes = stacked_axes.empty() ? Dims{1} : stacked_axes;
    for (const std::string& module : modules_with_state(parameter.name, target.spelling)) {
      Dims index(axes.size(), 0);
      do {
        const std::string key =
            formatted("{}._extra_state/shard_{}_{}", module, with_dots(index), with_dots(axes));
        items.emplace(key, Leaf::of_value({{key}}, nothing));
      } while (next_index(index, axes));
    }
  }
  // Only the GPT model leaves this one out.
  if (const std::string key = "output_layer._extra_state/shard_0_1";
      !hybrid_pattern_in(args_of(target.model)).empty())
    items.emplace(key, Leaf::of_value({{key}}, nothing));
  for (auto& [key, item] : items) leaves.push_back(std::move(item));
}

void add_tensors(const Parameter& parameter, bool is_distributed, StateDict& leaves) {
  const auto add_slot = [&](std::string_view slot, const Tensor& tensor) {
    leaves.push_back({{{formatted("optimizer.state.{}.{}", slot, parameter.name)}}, tensor});
  };
  if (parameter.weight) leaves.push_back({{{parameter.name}}, *parameter.weight});
  if (parameter.master) add_slot(is_distributed ? "param" : "fp32_param", *parameter.master);
  for (const auto& [slot, tensor] : parameter.slots) {
    if (tensor.rank() > 0) add_slot(slot, tensor);
  }
}

/// The plain optimizer saves one step for all parameters, unless its groups count.
Value plain_optimizer_value(const Checkpoint& model, Scope scope, Value outer, TorchSaver& saver) {
  Arena& arena = saver.arena();
  const Value state = arena.dict();
  for (const Parameter& parameter : model.parameters) {
    const std::optional<Tensor> step = find_slot(parameter, "step");
    if (!step || !is_in(scope, parameter)) continue;
    if (!outer.at("optimizer").at("param_groups").at(0).find("step"))
      arena.insert(state, "common_step", saver.value_of(*step));
    break;
  }
  arena.insert(outer.at("optimizer"), "state", state);
  return model.master_weights().empty() ? outer.at("optimizer") : outer;
}

Value common_value(const Checkpoint& model, const Document& common, TorchSaver& saver) {
  Arena& arena = saver.arena();
  const Value root = arena.without(arena.retain(common), "optimizer");
  const Value metadata = arena.dict({{"singleton_local_shards", Arena::boolean(false)},
                                     {"chained_optim_avoid_prefix", Arena::boolean(true)}});
  arena.insert(root, "content_metadata", metadata);
  if (!model.optimizer) return root;

  const bool is_distributed = args_of(model).is_set("use_distributed_optimizer");
  if (is_distributed)
    arena.insert(metadata, "distrib_optim_sharding_type", arena.string(kShardingType));
  const Value chain = arena.dict();
  for (const auto& [scope, groups] : chain_of(*model.optimizer)) {
    Value link = groups_value(model, groups, arena);
    link = is_distributed
               ? arena.with(link, "param_state_sharding_type", arena.string(kShardingType))
               : plain_optimizer_value(model, scope, link, saver);
    arena.insert(chain, arena.integer(std::ssize(chain.pairs())), link);
  }
  arena.insert(root, "optimizer", chain.pairs().size() == 1 ? chain.pairs()[0].value : chain);
  return root;
}

}  // namespace

void plan_torch_dist(const MegatronTarget& target, const WriteOptions& options,
                     const std::string& iteration, WritePlan& result) {
  const Checkpoint& model = target.model;
  const std::vector<Stack> stacks = stack(
      with_sections_apart(model), stacks_layers(model, options),
      stacks_tower(options.like && had_stacked_layers(*options.like) ? *options.like : model));
  StateDict leaves;
  for (const Stack& entry : stacks)
    add_tensors(entry.parameter, args_of(model).is_set("use_distributed_optimizer"), leaves);
  result.tensors = count_tensors(leaves);
  add_module_states(target, stacks, leaves);

  // Releases up to 0.18 look for the common state in a file, and later ones also in an item.
  const auto saver = std::make_shared<TorchSaver>();
  const Value common = common_value(model, common_state(model, options, result), *saver);
  const Document item{{saver, &saver->arena()}, saver->arena().list({common})};
  leaves.push_back(Leaf::of_value({{"common_state/shard_0_1"}}, item));
  const std::string folder = iteration + "/";
  std::vector<Output>& outputs = result.plan.outputs;
  // A loader reads whole chunks, so each layer is one.
  outputs = plan_dcp(leaves, std::max<int64_t>(count_layers(model.parameters), 1), folder);
  outputs.push_back(Output::of(folder + "common.pt", saver->lay_out(common)));
  outputs.push_back(Output::of_text(folder + "metadata.json", kMetadataJson));
}

WritePlan write_megatron_dist(const Checkpoint& checkpoint, const WriteOptions& options) {
  WritePlan result;
  const MegatronTarget target =
      prepare_for_megatron(checkpoint, options, /*is_dist=*/true, result.notes);
  plan_torch_dist(target, options, iteration_folder(target.model), result);
  finish_run_folder(target.model, result);
  return result;
}

}  // namespace reshard
