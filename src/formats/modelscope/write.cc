#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "containers/json.h"
#include "containers/torch/save.h"
#include "formats/driver.h"
#include "formats/modelscope/driver.h"
#include "formats/modelscope/experts.h"
#include "models/megatron/args.h"
#include "models/rules/builtin.h"
#include "models/rules/splitter.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

std::optional<int64_t> count_heads(const Checkpoint& checkpoint) {
  const std::optional<int64_t> in_args = args_of(checkpoint).count("num_attention_heads");
  return in_args ? in_args : json_beside(checkpoint, "config.json").count("num_attention_heads");
}

void require_fit(const Checkpoint& checkpoint, const Splitter& splitter, int64_t ranks) {
  DegreeCheck degree(option::kTp, ranks);
  if (const std::optional<int64_t> heads = count_heads(checkpoint))
    degree.must_divide(*heads, formatted("the {} attention heads", *heads));
  for (const Parameter& parameter : checkpoint.parameters) splitter.check(parameter, ranks, degree);
  degree.finish(checkpoint.origin.path.string());
}

/// A bare state dict has only its names to tell the order of the rows in a QKV weight.
void require_evident_qkv_order(const Checkpoint& checkpoint) {
  const std::vector<Parameter>& parameters = checkpoint.parameters;
  if (name_scheme_of(parameters) != NameScheme::kMegatronLegacy ||
      checkpoint.origin.format == kModelScopeFormat)
    return;
  constexpr double kLastChange = 2;
  const double version = qkv_version(checkpoint, parameters);
  if (version >= kLastChange && known_qkv_version({}, parameters)) return;
  throw unsupported(
      "{}: its QKV rows are in the order of checkpoint_version {}, which ModelScope's files cannot "
      "record",
      checkpoint.origin.path, version);
}

std::vector<NamedTensor> weights_of(const Checkpoint& checkpoint, Splitter& splitter, int64_t rank,
                                    int64_t ranks) {
  Checkpoint share;
  for (const Parameter& parameter : checkpoint.parameters)
    share.parameters.push_back(splitter.share_of(parameter, rank, ranks));
  return share.weights();
}

/// Whether torch.load accepts the value with weights_only=True, as ModelScope loads.
bool is_plain(Value value, int depth = 0) {
  constexpr int kDeepestNesting = 16;
  const auto is_plain_below = [&](Value inner) {
    return depth < kDeepestNesting && is_plain(inner, depth + 1);
  };
  using Kind = Value::Kind;
  if (value.is_sequence() || value.is(Kind::kSet))
    return std::ranges::all_of(value.items(), is_plain_below);
  if (value.is(Kind::kDict)) {
    return std::ranges::all_of(value.pairs(), is_plain_below, &Pair::key) &&
           std::ranges::all_of(value.pairs(), is_plain_below, &Pair::value);
  }
  if (value.is(Kind::kObject))
    return value.type_name() == "set" && is_plain_below(value.object().arguments);
  return !value.is(Kind::kGlobal) && !value.is(Kind::kFrozenSet);
}

/// The trainer's fields, with the state dict still to be added.
Value fields_of(const Checkpoint& checkpoint, int64_t ranks, Arena& arena, WritePlan& result) {
  const Value fields = arena.dict();
  StateDict left_out;
  for (const Leaf& leaf : checkpoint.extras) {
    const bool is_own = checkpoint.origin.format == kModelScopeFormat && leaf.tensor() == nullptr;
    if (is_own && leaf.path[0].text == "mp_world_size") {
      arena.insert(fields, "mp_world_size", arena.integer(ranks));
    } else if (is_own && !contains(leaf.path[0].text, "rng") && is_plain(leaf.value().root)) {
      arena.insert(fields, leaf.path[0].text, arena.retain(leaf.value()));
    } else {
      left_out.push_back(leaf);
    }
  }
  result.notes.list("left out", top_keys(left_out));
  return fields;
}

/// The configuration.json for `ranks` ranks. One is made if the source has none, since bare state
/// dicts do not say how many ranks there are.
Output configuration_for(const std::optional<Location>& path, int64_t ranks) {
  const Settings old = path ? Settings::from_json(*path) : Settings({}, "");
  Arena arena;
  Value section = old.get("megatron");
  // Without this section ModelScope takes defaults by the model's type, which it then replaces.
  const std::string_view type =
      old.section(old.section("model").has("type") ? "model" : "pipeline").text("type");
  if (section.is_none() && is_one_of(type, {"plug", "mglm-text-summarization"}))
    section = arena.dict({{"version", arena.string("v1")}, {"seed", arena.integer(1234)}});
  for (const char* key :
       {"world_size", "tensor_model_parallel_size", "checkpoint_tensor_model_parallel_size"})
    section = arena.with(section, key, arena.integer(ranks));
  if (type == "gpt-moe") {
    // Its further ranks share the experts out.
    const int64_t world = old.section("megatron").count("world_size").value_or(ranks);
    section = arena.with(section, "world_size", arena.integer(std::lcm(world, ranks)));
    section = arena.with(section, "version", arena.string("moe"));
  }
  Value root = arena.with(old.document().root, "megatron", section);
  // ModelScope's pipelines start as many processes as the model's section says.
  for (const char* key : {"world_size", "model_parallel_size"}) {
    if (old.section("model").has(key))
      root = arena.with(root, "model", arena.with(root.at("model"), key, arena.integer(ranks)));
  }
  std::string text = to_json(root, JsonStyle::kIndented);
  return path ? edited_copy_of(*path, std::move(text))
              : Output::of_text("configuration.json", std::move(text));
}

}  // namespace

std::vector<NamedTensor> modelscope_rank_weights(const Checkpoint& checkpoint, int64_t rank,
                                                 int64_t ranks) {
  Splitter splitter(checkpoint);
  require_fit(checkpoint, splitter, ranks);
  return weights_of(checkpoint, splitter, rank, ranks);
}

std::vector<Output> moe_rank_files(const Checkpoint& checkpoint, std::vector<NamedTensor> weights,
                                   int64_t rank, const Path& folder, Value fields) {
  std::vector<Output> files = take_expert_files(weights, rank, folder);
  if (files.empty()) return files;
  const Origin& origin = checkpoint.origin;
  const bool is_same_format = origin.format == kModelScopeFormat;
  std::string key =
      json_beside(checkpoint, "config.json").is_set("load_ds_ckpts") ? "module" : "model";
  if (is_same_format && !origin.weights_key.empty()) key = origin.weights_key[0].text;
  const bool is_early = is_same_format && origin.files[0].filename() == modelscope_file_name(0);
  TorchSaver saver;
  const Value root = saver.arena().with(fields, key, saver.tree_of(state_dict_of(weights)));
  files.push_back(Output::of(folder / (is_early ? modelscope_file_name(rank) : moe_file_name(rank)),
                             saver.lay_out(root)));
  return files;
}

WritePlan write_modelscope(const Checkpoint& checkpoint, const WriteOptions& options) {
  const Origin& origin = checkpoint.origin;
  const bool is_same_format = origin.format == kModelScopeFormat;
  const int64_t ranks = options.parallel.tp.value_or(is_same_format ? origin.ranks : 1);
  Splitter splitter(checkpoint);
  require_fit(checkpoint, splitter, ranks);
  WritePlan result{.tensors = std::ssize(checkpoint.parameters)};
  if (ranks > 1 && !count_heads(checkpoint))
    result.notes.warn(message(
        "the number of attention heads is not recorded, and {} must divide it", option::kTp));

  if (ranks > 1) {
    require_joinable(checkpoint,
                     rules_for({.extras = is_same_format ? checkpoint.extras : StateDict(),
                                .rules = options.rules},
                               checkpoint.parameters));
  }
  const std::optional<Location> configuration = checkpoint.side_file("configuration.json");
  if (configuration || !is_same_format ||
      name_scheme_of(checkpoint.parameters) == NameScheme::kUnknown)
    result.plan.outputs.push_back(configuration_for(configuration, ranks));
  carry_side_files(checkpoint, options, result);
  Arena arena;
  const Value fields = fields_of(checkpoint, ranks, arena, result);
  const bool is_wrapped = is_same_format && !origin.weights_key.empty();
  if (!is_wrapped) require_evident_qkv_order(checkpoint);
  const Path folder = !is_same_format ? "model" : origin.home.empty() ? "" : own_name(origin.path);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const std::vector<NamedTensor> weights = weights_of(checkpoint, splitter, rank, ranks);
    if (std::vector<Output> files = moe_rank_files(checkpoint, weights, rank, folder, fields);
        !files.empty()) {
      append(result.plan.outputs, std::move(files));
      continue;
    }
    TorchSaver saver;
    Value root = saver.tree_of(state_dict_of(weights));
    if (is_wrapped) root = saver.arena().with(fields, origin.weights_key[0].text, root);
    result.plan.outputs.push_back(
        Output::of(folder / modelscope_file_name(rank), saver.lay_out(root)));
  }
  if (is_same_format && !origin.pointer.empty())
    result.plan.outputs.push_back(Output::of_text(kTrackerName, folder.string()));
  return result;
}

}  // namespace reshard
