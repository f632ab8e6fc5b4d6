#include <algorithm>
#include <map>
#include <numeric>

#include "base/text.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/write/write.h"
#include "models/rules/splitter.h"

namespace reshard {
namespace {

Dims even_stages(const Grid& grid, int64_t layers, const std::string& where) {
  DegreeCheck stages(option::kPp, grid.pp);
  stages.must_divide(layers, message("the {} ({} gives uneven stages)", counted(layers, "layer"),
                                     option::kStageLayers));
  stages.finish(where);
  DegreeCheck chunks(option::kVpp, grid.vpp);
  chunks.must_divide(layers / grid.pp,
                     formatted("a stage's {}", counted(layers / grid.pp, "layer")));
  chunks.finish(where);
  Dims counts(grid.pp * grid.vpp, layers / grid.pp / grid.vpp);
  return counts;
}

void require_expressible(const Grid& grid, int64_t layers) {
  const Dims& counts = grid.stage_layers;
  if (std::ssize(counts) != grid.pp || grid.vpp > 1 ||
      std::accumulate(counts.begin(), counts.end(), int64_t{0}) != layers) {
    throw usage_error("{} takes a number for each of {}, adding up to {}, and no {}",
                      option::kStageLayers, counted(grid.pp, "stage"), layers, option::kVpp);
  }
  if (grid.pp > 2 && std::count(counts.begin() + 1, counts.end() - 1, counts[1]) != grid.pp - 2)
    throw usage_error("{}: Megatron lets only the first and the last stage differ",
                      option::kStageLayers);
}

/// Expert ranks all hold the same names, so no expert may lack a tensor that another has.
void require_every_expert(const Checkpoint& model, int64_t experts) {
  std::map<std::string, int64_t> counts;
  for (const Parameter& parameter : model.parameters) {
    if (const std::optional<Numbered> expert = expert_in(parameter.name))
      ++counts[expert->prefix + "*" + expert->suffix];
  }
  for (const auto& [names, count] : counts) {
    if (count == experts) continue;
    throw usage_error("{}: only {} of the {} experts have '{}'", model.origin.path, count, experts,
                      names)
        .with_hint("leave a tensor out of all experts or of none");
  }
}

/// A hybrid marks the ends of its stages in its pattern. Returns whether the model is one.
bool record_in_pattern(const Dims& stage_layers, const Settings& old, ArgsEditor& args) {
  std::string letters(hybrid_pattern_in(old));
  if (letters.empty()) return false;
  const char* key =
      old.is_set("hybrid_layer_pattern") ? "hybrid_layer_pattern" : "hybrid_override_pattern";
  const std::string_view of_mtp = old.text(key).substr(letters.size());
  std::erase(letters, '|');
  std::vector<std::string> stages;
  for (const int64_t count : stage_layers) {
    stages.push_back(letters.substr(0, count));
    letters.erase(0, count);
  }
  args.set_text(key, join(stages, "|") + std::string(of_mtp));
  return true;
}

}  // namespace

Grid target_grid(const Checkpoint& source, const ModelParallel& asked) {
  const Origin& origin = source.origin;
  const Degrees from = continues_megatron_run(source) ? origin.degrees : Degrees();
  const int64_t layers = count_layers(source.parameters);
  const int64_t listed_stages = std::ssize(asked.stage_layers);
  Grid grid{.tp = asked.tp.value_or(from.tp.value_or(1)),
            .pp = asked.pp.value_or(listed_stages > 0 ? listed_stages : from.pp.value_or(1)),
            .ep = asked.ep.value_or(from.ep.value_or(1)),
            .stage_layers = asked.stage_layers};
  grid.vpp =
      asked.vpp.value_or(grid.pp == from.pp && listed_stages == 0 ? from.vpp.value_or(1) : 1);
  grid.etp = asked.etp.value_or(from.etp == from.tp ? grid.tp : from.etp.value_or(1));
  if (count_experts(source.parameters) == 0 && (grid.ep > 1 || grid.etp != grid.tp))
    throw usage_error("{}: it has no experts, so {} and {} do not apply", origin.path, option::kEp,
                      option::kEtp);
  if (grid.vpp > 1 && grid.pp == 1)
    throw usage_error("{} needs {} above 1", option::kVpp, option::kPp);

  if (listed_stages > 0) {
    require_expressible(grid, layers);
  } else if (grid.pp == from.pp && grid.vpp == from.vpp && !origin.stage_layers.empty()) {
    grid.stage_layers = origin.stage_layers;
    grid.mtp_stage = Grid::in_args(args_of(source)).mtp_stage;
  } else {
    grid.stage_layers = even_stages(grid, layers, origin.path.string());
  }
  return grid;
}

/// The delta net and Mamba are cut between their groups of heads.
void check_linear_heads(const Checkpoint& model, const Settings& args, DegreeCheck& dense) {
  for (const char* key : {"linear_num_key_heads", "mamba_num_groups"}) {
    const bool applies =
        has_name_with(model.parameters, key[0] == 'l' ? "attention.A_log" : "mixer.A_log");
    if (applies && args.has(key))
      dense.must_divide(args.required_count(key),
                        formatted("{} = {}", key, args.required_count(key)));
  }
}

void require_fit(const Checkpoint& model, const Grid& grid, bool is_cut, Notes& notes) {
  const Settings args = args_of(model);
  DegreeCheck dense(option::kTp, grid.tp);
  DegreeCheck own_grid(option::kEtp, grid.etp);
  DegreeCheck& of_experts = grid.etp == grid.tp ? dense : own_grid;
  if (const std::optional<int64_t> heads = args.count("num_attention_heads")) {
    const int64_t groups = query_groups_in(args);
    dense.must_divide(*heads, formatted("the {} attention heads", *heads));
    check_linear_heads(model, args, dense);
    dense.must_divide_or_be_multiple_of(groups, formatted("the {} query groups", groups));
    if (grid.tp > groups && *heads % grid.tp == 0)
      notes.warn("only recent releases of Megatron take more ranks than query groups");
  } else if (grid.tp > 1) {
    notes.warn(message("the number of attention heads is not recorded, and {} must divide it",
                       option::kTp));
  }
  const Splitter splitter(model);
  for (const Parameter& parameter : model.parameters) {
    const Rule* rule = splitter.rule_for(parameter);
    if (rule != nullptr && rule->is_vocabulary) continue;  // It is padded to fit.
    if (rule == nullptr && !is_cut) continue;
    const bool is_expert = is_of_experts(parameter.name);
    splitter.check(parameter, is_expert ? grid.etp : grid.tp, is_expert ? of_experts : dense);
  }
  const int64_t count = count_experts(model.parameters);
  DegreeCheck experts(option::kEp, grid.ep);
  experts.must_divide(count, formatted("the {} experts", count));
  for (const DegreeCheck* check : {&dense, &own_grid, &experts})
    check->finish(model.origin.path.string());
  if (grid.ep > 1) require_every_expert(model, count);
}

void record_in_args(const Grid& grid, const Checkpoint& source, ArgsEditor& args) {
  const int64_t world = std::ssize(grid.loading_ranks());
  args.set_count("tensor_model_parallel_size", grid.tp);
  args.set_count("pipeline_model_parallel_size", grid.pp);
  args.set_count("transformer_pipeline_model_parallel_size", grid.pp);
  args.set_count("expert_model_parallel_size", grid.ep);
  args.set_count("expert_tensor_parallel_size", grid.etp);
  args.set_count("world_size", world);
  args.set_count("data_parallel_size", world / grid.tp / grid.pp);
  const Dims& layers = grid.stage_layers;
  if (continues_megatron_run(source) && source.origin.degrees.pp == grid.pp &&
      source.origin.stage_layers == layers)
    return;

  const auto if_so = [](bool holds, int64_t count) {
    return holds ? std::optional(count) : std::nullopt;
  };
  const bool is_hybrid = record_in_pattern(layers, args_of(source), args);
  const bool is_uneven = !is_hybrid && std::ranges::count(layers, layers[0]) != std::ssize(layers);
  args.set_count("virtual_pipeline_model_parallel_size", if_so(grid.vpp > 1, grid.vpp));
  args.set_count("num_layers_per_virtual_pipeline_stage",
                 if_so(grid.vpp > 1 && !is_hybrid, layers[0]));
  args.set_count("decoder_first_pipeline_num_layers", if_so(is_uneven, layers.front()));
  args.set_count("decoder_last_pipeline_num_layers", if_so(is_uneven, layers.back()));
  args.set("num_virtual_stages_per_pipeline_rank", {});
  args.set("pipeline_model_parallel_layout", {});
  args.set_flag("account_for_embedding_in_pipeline_split", false);
  args.set_flag("account_for_loss_in_pipeline_split", false);
}

}  // namespace reshard
