#include "base/text.h"
#include "formats/megatron/buffers.h"
#include "formats/megatron/read/read.h"
#include "models/megatron/args.h"

namespace reshard {
namespace {

using Items = std::map<std::string, Leaf>;

/// The items whose keys start with `prefix`.
std::vector<std::pair<std::string, const Leaf*>> items_below(const Items& items,
                                                             const std::string& prefix) {
  std::vector<std::pair<std::string, const Leaf*>> found;
  for (auto at = items.lower_bound(prefix); at != items.end() && at->first.starts_with(prefix);
       ++at)
    found.emplace_back(at->first, &at->second);
  return found;
}

Value groups_below(const Items& items, const std::string& prefix, Arena& arena) {
  const Value saved = arena.dict();
  for (const char* key : {"optimizer", "grad_scaler"}) {
    for (const auto& [rest, leaf] : items_below(items, formatted("{}{}/", prefix, key))) {
      if (leaf->tensor() == nullptr) arena.insert(saved, key, arena.retain(item_of(*leaf)));
    }
  }
  return saved;
}

/// Keys end in gbuf_idx_<buffer>.dtype_<dtypes>.bucket_idx_<bucket>.<slot>.
void assign_buffers(std::span<const FlatBuffer> buffers, const Items& items,
                    const std::string& prefix, const Settings& args, const std::string& where) {
  constexpr std::string_view kBucket = ".bucket_idx_";
  for (size_t i = 0; i < buffers.size(); ++i) {
    std::map<std::string, std::map<int64_t, Tensor>> buckets;
    for (const auto& [key, leaf] : items_below(items, formatted("{}gbuf_idx_{}.", prefix, i))) {
      const size_t at = key.rfind(kBucket);
      if (at == std::string::npos || leaf->tensor() == nullptr) continue;
      const std::vector<std::string> parts = split(key.substr(at + kBucket.size()), '.');
      buckets[parts.back()].emplace(parse_count(parts[0]).value_or(0), *leaf->tensor());
    }
    std::vector<NamedTensor> flats;
    for (const auto& [slot, by_number] : buckets) {
      std::vector<Tensor> in_order;
      for (const auto& [number, bucket] : by_number) in_order.push_back(bucket);
      flats.push_back({slot, Tensor::concatenate(in_order, 0)});
    }
    buffers[i].assign(flats, args, where);
  }
}

void take_state(const Checkpoint& joined, const Checkpoint& live, Checkpoint& checkpoint) {
  std::map<std::string_view, const Parameter*> by_name;
  for (const Parameter& parameter : joined.parameters) by_name.emplace(parameter.name, &parameter);
  for (size_t i = 0; i < live.parameters.size(); ++i) {
    const Parameter& with_state = *by_name.at(live.parameters[i].name);
    Parameter& own = checkpoint.parameters[i];
    own.master = with_state.master;
    own.slots = with_state.slots;
    if (own.master) own.optimizer_name = own.name;
  }
}

}  // namespace

void add_flat_state(Checkpoint& checkpoint, const Checkpoint& live, const Items& items) {
  const Settings args = args_of(checkpoint);
  const std::string where = checkpoint.origin.path.string();
  Grid grid = Grid::in_args(args);
  if (grid.stage_layers.empty()) {
    throw unsupported("{}: {}, so nothing tells which layers each stage's optimizer had", where,
                      args.has("num_layers") ? "its pipeline_model_parallel_layout cannot be read"
                                             : "it has neither args nor run_config.yaml")
        .with_cause(Cause::kUnreadableOptimizer);
  }
  const bool is_chain = items.begin()->first.starts_with("chained_");
  const auto prefix_of = [&](Scope scope, int64_t rank) {
    return formatted("{}optimizer.distributed.dp_group_idx_{}.",
                     is_chain ? formatted("chained_{}.", scope == Scope::kExperts ? 1 : 0) : "",
                     rank);
  };
  const bool has_expert_chain =
      is_chain && !items_below(items, prefix_of(Scope::kExperts, 0)).empty();
  const Scope first_scope = has_expert_chain ? Scope::kDense : Scope::kAll;

  const bool has_quantized = !quantizing_setting(args).empty();
  RankSplitter splitter(live, grid);
  std::vector<RankShare> shares;
  for (const Grid::Rank& rank : grid.saving_ranks()) {
    RankShare& share = shares.emplace_back(RankShare{rank, where, splitter.share_of(rank)});
    const auto is_quantized = [&](size_t chunk, const Parameter& parameter) {
      return has_quantized &&
             was_quantized(args, parameter.name, splitter.first_layer_of(rank, chunk));
    };
    const auto assign = [&](Scope scope, int64_t number) {
      assign_buffers(
          FlatBuffer::of(share.chunks, scope, splitter.repeats_embedding(), is_quantized), items,
          prefix_of(scope, number), args, where);
    };
    if (rank.is_first_with_dense) assign(first_scope, (rank.stage * grid.tp) + rank.tensor);
    if (rank.is_first_with_experts && has_expert_chain)
      assign(Scope::kExperts,
             (((rank.stage * grid.ep) + rank.expert) * grid.etp) + rank.expert_tensor);
  }
  Checkpoint joined{.rules = live.rules, .origin = live.origin};
  join_shares(std::move(shares), splitter.repeats_embedding(), grid, joined);
  take_state(joined, live, checkpoint);

  const auto arena = std::make_shared<Arena>();
  std::vector<ChainLink> links{
      {first_scope, 0, groups_below(items, prefix_of(first_scope, 0), *arena)}};
  if (has_expert_chain)
    links.push_back(
        {Scope::kExperts, 1, groups_below(items, prefix_of(Scope::kExperts, 0), *arena)});
  add_groups(checkpoint, links, arena);
}

}  // namespace reshard
