#include "base/text.h"
#include "engine/read/gather.h"
#include "formats/megatron/buffers.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/read/read.h"
#include "models/megatron/args.h"
#include "state/parameters.h"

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

/// A degree that does not divide the weights cannot be the one that ran.
void require_divisible(const Checkpoint& model, const Grid& grid) {
  const Splitter splitter(model);
  DegreeCheck dense(option::kTp, grid.tp);
  DegreeCheck experts(option::kEtp, grid.etp);
  for (const Parameter& one : model.parameters) {
    const bool is_expert = is_of_experts(one.name);
    splitter.check(one, is_expert ? grid.etp : grid.tp, is_expert ? experts : dense);
  }
  for (const DegreeCheck* check : {&dense, &experts}) check->finish(model.origin.path.string());
}

/// How the ranks that saved may have held the model.
struct Arrangement {
  Grid grid;
  Spelling spelling = Spelling::kLocal;
  FusedNormOrder norms = FusedNormOrder::kFirst;
};

class FlatStateReader {
 public:
  FlatStateReader(const Checkpoint& checkpoint, const Items& items)
      : checkpoint_(checkpoint),
        items_(items),
        args_(args_of(checkpoint)),
        where_(checkpoint.origin.path.string()),
        is_chain_(items.begin()->first.starts_with("chained_")),
        has_expert_chain_(is_chain_ && count_ranks(Scope::kExperts) > 0),
        first_scope_(has_expert_chain_ ? Scope::kDense : Scope::kAll) {}

  /// Lists what the files leave open, with the likeliest first.
  std::vector<Arrangement> arrangements() const {
    std::vector<Arrangement> all;
    if (describes_model(args_)) {
      const Grid grid = Grid::in_args(args_);
      if (grid.stage_layers.empty()) return {};
      all.push_back({grid, spelling_in(args_)});
      // A job that says "local" has fused norms only in modules of its own.
      if (all[0].spelling == Spelling::kLocal && has_name_with(checkpoint_.parameters, ".in_proj."))
        all.push_back({grid, Spelling::kLocal, FusedNormOrder::kLast});
      return all;
    }
    for (const Grid& grid : even_grids()) {
      for (const Spelling spelling :
           {Spelling::kTransformerEngine, Spelling::kLocal, Spelling::kGroupedExperts})
        all.push_back({grid, spelling});
    }
    return all;
  }

  /// Gives the checkpoint's parameters with their state. Throws if the buffers' sizes do not fit.
  std::vector<Parameter> place(const Arrangement& arrangement) const {
    Grid grid = arrangement.grid;
    const Checkpoint live{
        .parameters = as_in_model(checkpoint_.parameters, arrangement.spelling, arrangement.norms),
        .extras = checkpoint_.extras,
        .rules = checkpoint_.rules,
        .origin = {.path = checkpoint_.origin.path}};
    if (!describes_model(args_)) require_divisible(live, grid);
    RankSplitter splitter(live, grid);
    std::vector<RankShare> shares;
    for (const Grid::Rank& rank : grid.saving_ranks()) {
      RankShare& share = shares.emplace_back(RankShare{rank, where_, splitter.share_of(rank)});
      if (rank.is_first_with_dense)
        assign(first_scope_, (rank.stage * grid.tp) + rank.tensor, splitter, share);
      if (rank.is_first_with_experts && has_expert_chain_)
        assign(Scope::kExperts,
               (((rank.stage * grid.ep) + rank.expert) * grid.etp) + rank.expert_tensor, splitter,
               share);
    }
    Checkpoint joined{.extras = live.extras, .rules = live.rules, .origin = live.origin};
    join_shares(std::move(shares), splitter.adds_head(), grid, joined);

    std::map<std::string_view, size_t> positions;
    for (const Parameter& one : live.parameters)
      positions.emplace(one.name, std::stoul(one.optimizer_name));
    std::vector<Parameter> placed = checkpoint_.parameters;
    for (Parameter& with_state : joined.parameters) {
      Parameter& own = placed.at(positions.at(with_state.name));
      own.master = std::move(with_state.master);
      own.slots = std::move(with_state.slots);
      if (own.master) own.optimizer_name = own.name;
    }
    return placed;
  }

  std::vector<ChainLink> links(Arena& arena) const {
    std::vector<ChainLink> chain{
        {first_scope_, 0, groups_below(items_, prefix_of(first_scope_, 0), arena)}};
    if (has_expert_chain_)
      chain.push_back(
          {Scope::kExperts, 1, groups_below(items_, prefix_of(Scope::kExperts, 0), arena)});
    return chain;
  }

 private:
  std::string prefix_of(Scope scope, int64_t rank) const {
    return formatted("{}optimizer.distributed.dp_group_idx_{}.",
                     is_chain_ ? formatted("chained_{}.", scope == Scope::kExperts ? 1 : 0) : "",
                     rank);
  }

  int64_t count_ranks(Scope scope) const {
    int64_t count = 0;
    while (!items_below(items_, prefix_of(scope, count)).empty()) ++count;
    return count;
  }

  /// The grids with equal stages and no virtual ones that have as many ranks as have saved.
  std::vector<Grid> even_grids() const {
    const int64_t ranks = count_ranks(first_scope_);
    const int64_t expert_ranks = has_expert_chain_ ? count_ranks(Scope::kExperts) : ranks;
    const int64_t layers = count_layers(checkpoint_.parameters);
    const int64_t experts = std::max<int64_t>(count_experts(checkpoint_.parameters), 1);
    std::vector<Grid> grids;
    for (int64_t pp = 1; pp <= ranks; ++pp) {
      if (ranks % pp != 0 || layers % pp != 0 || expert_ranks % pp != 0) continue;
      for (int64_t ep = 1; ep <= (has_expert_chain_ ? expert_ranks / pp : 1); ++ep) {
        if (expert_ranks / pp % ep == 0 && experts % ep == 0)
          grids.push_back({ranks / pp, pp, 1, ep, expert_ranks / pp / ep, Dims(pp, layers / pp)});
      }
    }
    return grids;
  }

  void assign(Scope scope, int64_t number, const RankSplitter& splitter, RankShare& share) const {
    const bool has_quantized = !quantizing_setting(args_).empty();
    const auto is_quantized = [&](size_t chunk, const Parameter& parameter) {
      return has_quantized &&
             was_quantized(args_, parameter.name, splitter.first_layer_of(share.rank, chunk));
    };
    assign_buffers(FlatBuffer::of(share.chunks, scope, splitter.repeat(), is_quantized), items_,
                   prefix_of(scope, number), args_, where_);
  }

  const Checkpoint& checkpoint_;
  const Items& items_;
  Settings args_;
  std::string where_;
  bool is_chain_;
  bool has_expert_chain_;
  Scope first_scope_;
};

/// Reads a sample of each master copy, which throws unless that rounds to its weight.
void check_samples(std::span<const Parameter> placed) {
  for (const Parameter& parameter : placed) {
    if (parameter.master) read_numbers(sample_of(*parameter.master));
  }
}

}  // namespace

std::vector<Parameter> as_in_model(std::vector<Parameter> stored, Spelling spelling,
                                   FusedNormOrder norms) {
  for (size_t i = 0; i < stored.size(); ++i) stored[i].optimizer_name = std::to_string(i);
  spell_as_local(stored);
  spell_as(spelling, stored);
  sort_as_registered(stored, norms);
  return stored;
}

void add_flat_state(Checkpoint& checkpoint, const Items& items) {
  const FlatStateReader reader(checkpoint, items);
  const bool has_args = describes_model(args_of(checkpoint));
  const std::vector<Arrangement> arrangements = reader.arrangements();
  for (size_t i = 0; i < arrangements.size(); ++i) {
    // The last arrangement that the args allow needs no trial, since each read checks it.
    const bool is_on_trial = !has_args || i + 1 < arrangements.size();
    try {
      std::vector<Parameter> placed =
          reading(checkpoint.origin.path, [&] { return reader.place(arrangements[i]); });
      if (is_on_trial) check_samples(placed);
      checkpoint.parameters = std::move(placed);
    } catch (const Error& error) {
      if (!is_on_trial || error.kind() == ErrorKind::kSystem ||
          error.kind() == ErrorKind::kCancelled)
        throw;
      continue;
    }
    arrangements[i].grid.record_in(checkpoint.origin);
    const auto arena = std::make_shared<Arena>();
    return add_groups(checkpoint, reader.links(*arena), arena);
  }
  throw unsupported("{}: {}, so nothing tells which layers each stage's optimizer had",
                    checkpoint.origin.path,
                    has_args ? "its pipeline_model_parallel_layout cannot be read"
                             : "it has neither args nor run_config.yaml, and no even stages fit")
      .with_cause(Cause::kUnreadableOptimizer);
}

}  // namespace reshard
