#include <set>

#include "base/text.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/rank_optimizer.h"
#include "formats/megatron/write/write.h"
#include "models/rules/builtin.h"

namespace reshard {
namespace {

/// The legacy model saves a dict for each of its parts, and each embedding is a part.
KeyPath legacy_path(const std::string& name) {
  std::vector<std::string> parts = split(name, '.');
  const bool is_of_stack = parts.size() > 2 && is_one_of(parts[1], {"encoder", "transformer"});
  if (is_of_stack) parts = {parts[0], parts[1], join(std::span(parts).subspan(2), ".")};
  KeyPath path;
  for (std::string& part : parts) path.push_back({std::move(part)});
  return path;
}

/// A strict load wants the `_extra_state` of each linear layer, even where that is None.
Value model_value(std::span<const Parameter> chunk, Spelling spelling, TorchSaver& saver) {
  StateDict leaves;
  std::set<std::string> stateful;
  for (const Parameter& parameter : chunk) {
    const std::string& name = parameter.name;
    if (!parameter.weight) continue;
    leaves.push_back(
        {spelling == Spelling::kLegacy ? legacy_path(name) : KeyPath{{name}}, *parameter.weight});
    for (const std::string& module : modules_with_state(name, spelling)) stateful.insert(module);
    if (is_final_norm(name) && spelling != Spelling::kLegacy) stateful.insert("output_layer");
  }
  for (const std::string& module : stateful)
    leaves.push_back(Leaf::of_value({{module + "._extra_state"}}, {}));
  return saver.tree_of(leaves);
}

/// A rank's file as the source saved it, if the reader kept that and the rank's share is the same.
/// The reader keeps it only for an optimizer with unknown keys.
std::optional<Document> as_saved(const MegatronTarget& target, const Grid::Rank& rank,
                                 const char* file) {
  const auto saved = target.model.templates.find(Path(target.grid.folder_of(rank)) / file);
  if (!target.has_saved_layout || saved == target.model.templates.end()) return std::nullopt;
  return saved->second;
}

}  // namespace

WritePlan write_megatron_torch(const Checkpoint& checkpoint, const WriteOptions& options) {
  WritePlan result;
  const MegatronTarget target =
      prepare_for_megatron(checkpoint, options, /*is_dist=*/false, result.notes);
  const Checkpoint& model = target.model;
  const Document common = common_state(model, options, result);
  const bool has_buffers = model.optimizer && args_of(model).is_set("use_distributed_optimizer");
  if (target.grid.tp > 1 || target.grid.etp > 1) {
    require_joinable(model,
                     rules_for({.extras = model.extras, .rules = options.rules}, model.parameters));
  }
  RankSplitter splitter(model, target.grid);
  int64_t process = 0;
  for (const Grid::Rank& rank : target.grid.loading_ranks()) {
    const Path folder = Path(iteration_folder(model)) / target.grid.folder_of(rank);
    Chunks chunks = splitter.share_of(rank);
    TorchSaver saver;
    Arena& arena = saver.arena();
    Value root = arena.without(arena.retain(common), "model");
    // Record the rank as Megatron does, so that ranks with equal weights do not look like copies.
    if (const Settings args = args_of(model); describes_model(args)) {
      ArgsEditor editor(args.document());
      editor.set_count("rank", process++);
      root = arena.with(root, "args", arena.retain(editor.finish()));
    } else {
      root = arena.with(root, kTensorRanksKey, arena.integer(target.grid.tp));
    }
    for (size_t i = 0; i < chunks.size(); ++i) {
      arena.insert(root, chunks.size() > 1 ? formatted("model{}", i) : "model",
                   model_value(chunks[i], target.spelling, saver));
    }
    if (model.optimizer) {
      const std::optional<Document> saved = as_saved(target, rank, kRankFileName);
      arena.insert(
          root, "optimizer",
          saved ? arena.retain(*saved).at("optimizer") : optimizer_value(model, chunks, saver));
    }
    result.plan.outputs.push_back(Output::of(folder / kRankFileName, saver.lay_out(root)));
    if (!has_buffers) continue;
    const std::optional<Document> saved = as_saved(target, rank, kBuffersFileName);
    const Value buffers =
        saved ? arena.retain(*saved) : buffers_value(model, rank, splitter.repeat(), chunks, saver);
    result.plan.outputs.push_back(Output::of(folder / kBuffersFileName, saver.lay_out(buffers)));
  }
  finish_run_folder(model, result);
  result.tensors = std::ssize(model.parameters) + std::ssize(model.optimizer_state());
  return result;
}

}  // namespace reshard
