// Joins what Megatron's ranks hold into a whole model, and splits one among them. A rank counts its
// layers and its experts from zero, and the last stage repeats a tied embedding as its head.
#pragma once

#include "formats/megatron/grid.h"
#include "models/rules/splitter.h"

namespace reshard {

/// The parameters of each of a rank's virtual stages, in the order of its model.
using Chunks = std::vector<std::vector<Parameter>>;

/// Why a later pipeline stage has a copy of the word embedding.
enum class EmbeddingRepeat : uint8_t {
  kNone,
  kAsHead,  ///< It is the tied output layer, and has that name.
  kForMtp,  ///< Multi-token prediction embeds tokens too. The copy keeps its name.
};

/// What one rank holds, and the file that it was read from.
struct RankShare {
  Grid::Rank rank;
  std::string file;
  Chunks chunks;
};

/// Adds the joined parameters to `checkpoint`, and records each stage's number of layers in `grid`.
/// `shares` must be in the order of the grid's ranks.
void join_shares(std::vector<RankShare> shares, bool is_tied, Grid& grid, Checkpoint& checkpoint);

class RankSplitter {
 public:
  /// The grid's stage_layers must add up to the model's layers, and its degrees must divide it.
  RankSplitter(const Checkpoint& checkpoint, Grid grid);

  /// What a rank holds, under its local names. Each parameter keeps its `optimizer_name`.
  Chunks share_of(const Grid::Rank& rank);
  /// Whether the last stage has the embedding as its output layer too.
  bool adds_head() const { return adds_head_; }
  EmbeddingRepeat repeat() const { return repeat_; }
  /// The number in the whole model of the layer that a rank's chunk counts as zero.
  int64_t first_layer_of(const Grid::Rank& rank, size_t chunk) const {
    return first_layers_[(chunk * grid_.pp) + rank.stage];
  }

 private:
  size_t virtual_stage_of(const std::string& name) const;

  Grid grid_;
  Splitter splitter_;
  int64_t experts_on_each_;
  Dims first_layers_;
  std::vector<std::vector<const Parameter*>> on_virtual_stages_;
  bool is_legacy_;
  const Parameter* embedding_ = nullptr;
  bool adds_head_ = false;
  EmbeddingRepeat repeat_ = EmbeddingRepeat::kNone;
};

}  // namespace reshard
