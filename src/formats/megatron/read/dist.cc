#include <algorithm>
#include <map>

#include "base/text.h"
#include "containers/dcp/read.h"
#include "containers/torch/file.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/masters.h"
#include "formats/megatron/optimizer.h"
#include "formats/megatron/read/optimizer_keys.h"
#include "formats/megatron/read/read.h"
#include "formats/megatron/stacks.h"
#include "models/megatron/args.h"
#include "models/megatron/names.h"
#include "models/megatron/sections.h"
#include "models/megatron/settings.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"

namespace reshard {
namespace {

/// Release 0.12 stores a slot as a grid of flat tiles: [2, 48, 16] as [2, 4, 1, 192].
Tensor untiled(const Tensor& stored, const Dims& shape) {
  if (stored.rank() != shape.size() + 1) return stored;
  Dims tiled(stored.shape().begin(), stored.shape().end() - 1);
  std::vector<size_t> order;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    tiled.push_back(shape[axis] / std::max<int64_t>(tiled[axis], 1));
    order.insert(order.end(), {axis, shape.size() + axis});
  }
  return stored.reshape(tiled).permute(order).reshape(shape);
}

class DistReader {
 public:
  DistReader(const Location& folder, const ReadOptions& options)
      : folder_(folder), options_(options) {
    if (is_file(folder / "metadata.json")) {
      const Settings metadata = Settings::from_json(folder / "metadata.json");
      if (metadata.text("sharded_backend") != "torch_dist") {
        throw unsupported("{}: its sharded_backend is '{}', and only torch_dist is read",
                          metadata.where(), metadata.text("sharded_backend"));
      }
    }
    DcpContents contents = read_dcp(folder);
    require_megatron_metadata(folder, contents.leaves);
    checkpoint_ = {.rules = options.rules.rules,
                   .ignored_settings = options.ignored_settings,
                   .origin = std::move(contents.origin),
                   .notes = std::move(contents.notes)};
    checkpoint_.origin.path = folder;
    for (Leaf& leaf : contents.leaves) classify(std::move(leaf));
  }

  Checkpoint read() && {
    const Document common = read_common_state();
    add_common_state(checkpoint_, common);
    add_run_files(checkpoint_, options_.parts);
    require_known_layout(common.root);
    const bool reads_optimizer =
        !optimizer_items_.empty() && should_read_masters_at(checkpoint_, options_.parts, folder_);
    const bool has_buffers = std::ranges::any_of(optimizer_items_, [](const auto& entry) {
      return contains(entry.first, "optimizer.distributed.");
    });
    if (reads_optimizer) require_known_optimizer(common.root);
    if (reads_optimizer && !has_buffers) add_named_state();

    strip_wrapper();
    for (const Parameter& stored : stacked_) unstack(stored, checkpoint_.parameters);
    join_sections(checkpoint_);
    mark_frozen(checkpoint_.parameters, args_of(checkpoint_));
    remember_stacking(stacked_, checkpoint_);
    for (Parameter& parameter : checkpoint_.parameters) {
      if (!parameter.optimizer_name.empty()) parameter.optimizer_name = parameter.name;
    }
    restore_model_order();
    if (reads_optimizer && has_buffers) {
      add_flat_state(checkpoint_, optimizer_items_);
    } else if (reads_optimizer) {
      add_steps_and_groups(common);
    }
    return std::move(checkpoint_);
  }

 private:
  void classify(Leaf leaf) {
    std::string key = dotted(leaf.path);
    if (key.starts_with("optimizer.") || key.starts_with("chained_")) {
      optimizer_items_.emplace(std::move(key), std::move(leaf));
    } else if (contains(key, "_extra_state")) {
      checkpoint_.extras.push_back({{{kModuleStates}, {key}}, std::move(leaf.content)});
    } else if (leaf.tensor() != nullptr) {
      stacked_.push_back({.name = std::move(key), .weight = *leaf.tensor()});
    } else if (key.starts_with("common_state/")) {
      common_item_ = std::move(leaf);
    } else {
      checkpoint_.extras.push_back(
          {{{key.substr(0, key.find('/'))}, {key}}, std::move(leaf.content)});
    }
  }

  void require_known_layout(Value common) {
    const Settings args = args_of(checkpoint_);
    const Grid grid = Grid::in_args(args);
    grid.record_in(checkpoint_.origin);
    require_known_weight_layout(checkpoint_, grid.tp, grid.etp);
    if (Settings({{}, common}, "").section("content_metadata").is_set("singleton_local_shards")) {
      throw unsupported("{}: it was saved with singleton_local_shards, whose keys are not known",
                        folder_);
    }
  }

  /// Throws at once for an unknown key, since torch_dist state is never copied as it is.
  void require_known_optimizer(Value common) {
    require_known_optimizer_layout(checkpoint_);
    const std::string where = folder_.string();
    UnknownKeys keys;
    keys.look_in_metadata(common.get("content_metadata"), where);
    if (common.find("optimizer")) keys.look_in_optimizer(common.at("optimizer"), where);
    for (const auto& [key, item] : optimizer_items_) {
      if (contains(key, ".dp_group_idx_")) keys.look_at_item(key, item, where);
    }
    if (keys.refusal()) throw Error(*keys.refusal());
    keys.apply_to(checkpoint_);
  }

  /// NeMo saves the model inside a wrapper, whose name is in every key.
  void strip_wrapper() {
    constexpr std::string_view kWrapper = "module.";
    if (!std::ranges::all_of(stacked_,
                             [&](const Parameter& one) { return one.name.starts_with(kWrapper); }))
      return;
    for (Parameter& parameter : stacked_) parameter.name.erase(0, kWrapper.size());
    if (!stacked_.empty()) checkpoint_.notes.add(formatted("took '{}' off the names", kWrapper));
  }

  Document read_common_state() {
    const Location path = folder_ / "common.pt";
    if (common_item_ && !is_present(path)) return item_of(*common_item_);
    const TorchFile file(path);
    checkpoint_.origin.files.push_back(path);
    return file.keep(file.root());
  }

  /// Sorts the checkpoint's parameters into the model's order.
  void restore_model_order() {
    const std::vector<Parameter> live =
        as_in_model(checkpoint_.parameters, spelling_in(args_of(checkpoint_)));
    std::vector<Parameter> unsorted = std::exchange(checkpoint_.parameters, {});
    for (const Parameter& parameter : live)
      checkpoint_.parameters.push_back(std::move(unsorted[std::stoul(parameter.optimizer_name)]));
  }

  /// Keys are optimizer.state.<slot>.<the weight's key>.
  void add_named_state() {
    constexpr std::string_view kPrefix = "optimizer.state.";
    std::map<std::string_view, Parameter*> by_name;
    for (Parameter& parameter : stacked_) by_name.emplace(parameter.name, &parameter);
    for (const auto& [key, leaf] : optimizer_items_) {
      const size_t start = key.find(kPrefix);
      const size_t dot = start == std::string::npos ? start : key.find('.', start + kPrefix.size());
      const auto owner =
          dot == std::string::npos ? by_name.end() : by_name.find(key.substr(dot + 1));
      if (owner == by_name.end() || leaf.tensor() == nullptr) {
        throw unsupported("{}: the optimizer's '{}' belongs to no weight", folder_, key)
            .with_cause(Cause::kUnreadableOptimizer);
      }
      Parameter& parameter = *owner->second;
      const std::string slot = key.substr(start + kPrefix.size(), dot - start - kPrefix.size());
      const Tensor tensor = untiled(*leaf.tensor(), shape_of(parameter));
      if (is_one_of(slot, {"param", "fp32_param"})) {
        parameter.master = tensor;
      } else {
        parameter.slots.push_back({slot, tensor});
      }
      parameter.optimizer_name = parameter.name;
    }
    const auto all = mapped(stacked_, [](Parameter& parameter) { return &parameter; });
    rebuild_masters(all, args_of(checkpoint_), folder_.string());
  }

  void add_steps_and_groups(const Document& common) {
    const std::vector<ChainLink> links = links_in(common.root.at("optimizer"));
    for (const ChainLink& link : links) {
      const Value saved = link.inner().get("state").get("common_step");
      if (saved.is_none()) continue;
      std::optional<Tensor> step = scalar_of(saved);
      if (!step) step = TensorRebuilder(folder_.string()).rebuild(saved, "common_step");
      for (Parameter& parameter : checkpoint_.parameters) {
        if (is_in(link.scope, parameter)) parameter.slots.push_back({"step", *step});
      }
    }
    add_groups(checkpoint_, links, common.arena);
  }

  const Location& folder_;
  const ReadOptions& options_;
  Checkpoint checkpoint_;
  std::vector<Parameter> stacked_;
  std::map<std::string, Leaf> optimizer_items_;
  std::optional<Leaf> common_item_;
};

}  // namespace

Checkpoint read_megatron_dist(const Location& folder, const ReadOptions& options) {
  return reading(folder, [&] { return DistReader(folder, options).read(); });
}

}  // namespace reshard
