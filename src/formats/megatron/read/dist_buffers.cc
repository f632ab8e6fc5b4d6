#include "formats/megatron/read/dist_buffers.h"

#include "base/text.h"
#include "formats/megatron/buffers.h"
#include "models/megatron/args.h"

namespace reshard {
namespace {

class BufferReader {
 public:
  BufferReader(Checkpoint& checkpoint, const std::map<std::string, Leaf>& items)
      : checkpoint_(checkpoint),
        items_(items),
        args_(args_of(checkpoint)),
        where_(checkpoint.origin.path.string()) {}

  void read(const Checkpoint& live) {
    Grid grid = Grid::in_args(args_);
    if (grid.stage_layers.empty()) {
      throw unsupported("{}: {}, so nothing tells which layers each stage's optimizer had", where_,
                        args_.has("num_layers")
                            ? "its pipeline_model_parallel_layout cannot be read"
                            : "it has neither args nor run_config.yaml")
          .with_cause(Cause::kUnreadableOptimizer);
    }
    const bool is_chain = items_.begin()->first.starts_with("chained_");
    const auto prefix_of = [&](Scope scope, int64_t rank) {
      return formatted("{}optimizer.distributed.dp_group_idx_{}.",
                       is_chain ? formatted("chained_{}.", scope == Scope::kExperts ? 1 : 0) : "",
                       rank);
    };
    const bool has_expert_chain = !items_below(prefix_of(Scope::kExperts, 0)).empty() && is_chain;
    const Scope first_scope = has_expert_chain ? Scope::kDense : Scope::kAll;

    const bool has_quantized = !quantizing_setting(args_).empty();
    RankSplitter splitter(live, grid);
    std::vector<RankShare> shares;
    for (const Grid::Rank& rank : grid.saving_ranks()) {
      RankShare& share = shares.emplace_back(RankShare{rank, where_, splitter.share_of(rank)});
      const auto is_quantized = [&](size_t chunk, const Parameter& parameter) {
        return has_quantized &&
               was_quantized(args_, parameter.name, splitter.first_layer_of(rank, chunk));
      };

      const auto deal = [&](Scope scope, int64_t number) {
        deal_buffers(
            FlatBuffer::of(share.chunks, scope, splitter.repeats_embedding(), is_quantized),
            prefix_of(scope, number));
      };
      if (rank.is_first_with_dense) deal(first_scope, (rank.stage * grid.tp) + rank.tensor);
      if (rank.is_first_with_experts && has_expert_chain)
        deal(Scope::kExperts,
             (((rank.stage * grid.ep) + rank.expert) * grid.etp) + rank.expert_tensor);
    }
    Checkpoint joined{.rules = live.rules, .origin = live.origin};
    join_shares(std::move(shares), splitter.repeats_embedding(), grid, joined);
    take_state(joined, live);

    const auto arena = std::make_shared<Arena>();
    std::vector<ChainLink> links{{first_scope, 0, groups_below(prefix_of(first_scope, 0), *arena)}};
    if (has_expert_chain)
      links.push_back({Scope::kExperts, 1, groups_below(prefix_of(Scope::kExperts, 0), *arena)});
    add_groups(checkpoint_, links, arena);
  }

 private:
  /// Keys end in gbuf_idx_<buffer>.dtype_<dtypes>.bucket_idx_<bucket>.<slot>.
  void deal_buffers(std::span<const FlatBuffer> buffers, const std::string& prefix) const {
    constexpr std::string_view kBucket = ".bucket_idx_";
    for (size_t i = 0; i < buffers.size(); ++i) {
      std::map<std::string, std::map<int64_t, Tensor>> buckets;
      for (const auto& [key, leaf] : items_below(formatted("{}gbuf_idx_{}.", prefix, i))) {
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
      buffers[i].deal(flats, args_, where_);
    }
  }

  void take_state(const Checkpoint& joined, const Checkpoint& live) {
    std::map<std::string_view, const Parameter*> by_name;
    for (const Parameter& parameter : joined.parameters)
      by_name.emplace(parameter.name, &parameter);
    for (size_t i = 0; i < live.parameters.size(); ++i) {
      const Parameter& with_state = *by_name.at(live.parameters[i].name);
      Parameter& own = checkpoint_.parameters[i];
      own.master = with_state.master;
      own.slots = with_state.slots;
      if (own.master) own.optimizer_name = own.name;
    }
  }

  Value groups_below(const std::string& prefix, Arena& arena) const {
    const Value saved = arena.dict();
    for (const char* key : {"optimizer", "grad_scaler"}) {
      for (const auto& [rest, leaf] : items_below(formatted("{}{}/", prefix, key))) {
        if (leaf->tensor() == nullptr) arena.insert(saved, key, arena.retain(item_of(*leaf)));
      }
    }
    return saved;
  }

  std::vector<std::pair<std::string, const Leaf*>> items_below(const std::string& prefix) const {
    std::vector<std::pair<std::string, const Leaf*>> items;
    for (auto item = items_.lower_bound(prefix);
         item != items_.end() && item->first.starts_with(prefix); ++item) {
      items.emplace_back(item->first, &item->second);
    }
    return items;
  }

  Checkpoint& checkpoint_;
  const std::map<std::string, Leaf>& items_;
  Settings args_;
  std::string where_;
};

}  // namespace

void add_flat_state(Checkpoint& checkpoint, const Checkpoint& live,
                    const std::map<std::string, Leaf>& items) {
  BufferReader(checkpoint, items).read(live);
}

Document item_of(const Leaf& leaf) {
  const Document list = leaf.value();
  return {list.arena, list.root.at(0)};
}

}  // namespace reshard
