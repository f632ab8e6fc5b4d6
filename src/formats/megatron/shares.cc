#include "formats/megatron/shares.h"

#include <algorithm>

#include "base/text.h"
#include "models/megatron/args.h"
#include "models/megatron/names.h"
#include "models/megatron/order.h"
#include "models/rules/builtin.h"
#include "models/rules/joiner.h"
#include "state/parameters.h"

namespace reshard {
namespace {

std::string shifted(const std::string& name, int64_t layers, int64_t experts) {
  const std::optional<Numbered> layer = layer_in(name);
  std::string result = layer ? layer->with(layer->number + layers) : name;
  const std::optional<Numbered> expert = expert_in(result);
  return expert ? expert->with(expert->number + experts) : result;
}

/// Ranks that differ only in their place among the tensor ranks hold the same names.
void require_same_names(const RankShare& share, const RankShare& first) {
  const auto have_same_names = [](const auto& left, const auto& right) {
    return std::ranges::is_permutation(left, right, {}, &Parameter::name, &Parameter::name);
  };
  if (std::ranges::equal(share.chunks, first.chunks, have_same_names)) return;
  throw damaged("{}: it has other tensors than {}", share.file, first.file)
      .with_cause(Cause::kMixedSaves);
}

/// Adds one chunk of a rank under its names in the whole model. `embedding` is the last word
/// embedding that was added, which a tied output layer repeats. A stage with multi-token prediction
/// computes its logits from its own copy of that, and never uses the head that it also has.
void add_chunk(const RankShare& share, size_t chunk, int64_t first_layer, const Grid& grid,
               bool is_tied, Parameter& embedding, Joiner& joiner) {
  const Grid::Rank& rank = share.rank;
  const int64_t first_expert = rank.expert * count_experts(share.chunks[chunk]);
  const bool has_unused_head =
      is_tied && std::ranges::any_of(share.chunks[chunk], is_of_mtp, &Parameter::name) &&
      grid.pp > 1;
  for (Parameter parameter : share.chunks[chunk]) {
    std::string where = share.file;
    if (is_word_embedding(parameter.name)) embedding = parameter;
    // A critic's head has another shape, even if the args of its base model tie the two.
    if (is_tied && embedding.weight && is_output_layer(parameter.name) &&
        shape_of(parameter) == shape_of(embedding)) {
      if (has_unused_head) continue;
      where += formatted(" (as '{}')", std::exchange(parameter.name, embedding.name));
    }
    parameter.name = shifted(parameter.name, first_layer, first_expert);
    if (!parameter.optimizer_name.empty()) parameter.optimizer_name = parameter.name;
    const bool is_expert = is_of_experts(parameter.name);
    joiner.add(std::move(parameter), is_expert ? rank.expert_tensor : rank.tensor,
               is_expert ? grid.etp : grid.tp, where);
  }
}

}  // namespace

void join_shares(std::vector<RankShare> shares, bool is_tied, Grid& grid, Checkpoint& checkpoint) {
  const size_t on_each_stage = shares.size() / grid.pp;
  grid.vpp = std::ssize(shares[0].chunks);
  for (size_t i = 0; i < shares.size(); ++i) {
    if (shares[i].chunks.size() != shares[0].chunks.size())
      require_same_names(shares[i], shares[0]);
    require_same_names(shares[i], shares[i - (i % on_each_stage)]);
  }
  Joiner joiner;
  Parameter embedding;
  grid.stage_layers.clear();
  int64_t first_layer = 0;
  for (int64_t chunk = 0; chunk < grid.vpp; ++chunk) {
    for (int64_t stage = 0; stage < grid.pp; ++stage) {
      const auto of_stage = std::span(shares).subspan(stage * on_each_stage, on_each_stage);
      for (const RankShare& share : of_stage)
        add_chunk(share, chunk, first_layer, grid, is_tied, embedding, joiner);
      first_layer += grid.stage_layers.emplace_back(count_layers(of_stage[0].chunks[chunk]));
    }
  }
  joiner.join_into(checkpoint, rules_for(checkpoint, joiner.samples()));
  // The experts of later ranks were added after all other parameters.
  if (grid.ep > 1) gather_experts(checkpoint.parameters);
}

RankSplitter::RankSplitter(const Checkpoint& checkpoint, Grid grid)
    : grid_(std::move(grid)),
      splitter_(checkpoint),
      experts_on_each_(count_experts(checkpoint.parameters) / grid_.ep),
      on_virtual_stages_(grid_.pp * grid_.vpp),
      is_legacy_(spelling_of(checkpoint.parameters) == Spelling::kLegacy) {
  int64_t first = 0;
  for (const int64_t count : grid_.stage_layers)
    first_layers_.push_back(std::exchange(first, first + count));
  for (const Parameter& parameter : checkpoint.parameters) {
    on_virtual_stages_[virtual_stage_of(parameter.name)].push_back(&parameter);
    if (is_word_embedding(parameter.name)) embedding_ = &parameter;
  }
  if (grid_.pp == 1 || embedding_ == nullptr) return;
  const auto has = [&](bool (*is_wanted)(std::string_view)) {
    return std::ranges::any_of(checkpoint.parameters, is_wanted, &Parameter::name);
  };
  adds_head_ =
      !has(is_output_layer) && !args_of(checkpoint).is_set("untie_embeddings_and_output_weights");
  if (adds_head_) repeat_ = EmbeddingRepeat::kAsHead;
  if (has(is_of_mtp)) repeat_ = EmbeddingRepeat::kForMtp;
}

size_t RankSplitter::virtual_stage_of(const std::string& name) const {
  if (on_virtual_stages_.size() == 1) return 0;
  if (const std::optional<Numbered> layer = layer_in(name))
    return std::ranges::upper_bound(first_layers_, layer->number) - first_layers_.begin() - 1;
  if (contains("." + name, ".embedding.") || is_of_tower(name)) return 0;
  const size_t last = on_virtual_stages_.size() - 1;
  if (is_of_mtp(name)) return grid_.mtp_stage.value_or(last);
  if (is_final_norm(name) || contains(name, "output_layer.")) return last;
  throw unsupported("nothing says which pipeline stage has '{}'", name)
      .with_hint(message("pass {} or {}, or leave it out with {}", option::kPp(1),
                         option::kTo("megatron-dist"), option::kExclude));
}

Chunks RankSplitter::share_of(const Grid::Rank& rank) {
  Chunks chunks(grid_.vpp);
  for (int64_t chunk = 0; chunk < grid_.vpp; ++chunk) {
    const size_t stage = (chunk * grid_.pp) + rank.stage;
    if (repeat_ == EmbeddingRepeat::kForMtp && stage > 0 && stage == virtual_stage_of("mtp."))
      chunks[chunk].push_back(splitter_.share_of(*embedding_, rank.tensor, grid_.tp));
    for (const Parameter* whole : on_virtual_stages_[stage]) {
      const std::optional<Numbered> expert = expert_in(whole->name);
      if (expert && expert->number / experts_on_each_ != rank.expert) continue;
      Parameter& share = chunks[chunk].emplace_back(
          is_of_experts(whole->name) ? splitter_.share_of(*whole, rank.expert_tensor, grid_.etp)
                                     : splitter_.share_of(*whole, rank.tensor, grid_.tp));
      share.name = shifted(share.name, -first_layers_[stage], -rank.expert * experts_on_each_);
    }
  }
  if (adds_head_ && rank.stage == grid_.pp - 1) {
    Parameter copy = splitter_.share_of(*embedding_, rank.tensor, grid_.tp);
    copy.name = is_legacy_ ? "word_embeddings_for_head.weight"
                           : replaced(copy.name, "embedding.word_embeddings", "output_layer");
    chunks.back().push_back(std::move(copy));
  }
  return chunks;
}

}  // namespace reshard
