// The files in a DeepSpeed tag folder. R is a data-parallel rank, and MM a model-parallel one:
// its pipeline stage × the tensor-parallel degree + its tensor rank.
//
//   mp_rank_MM_model_states.pt                         stages 0 to 2
//   zero_pp_rank_R_mp_rank_MM_model_states.pt          stage 3
//   [bf16_]zero_pp_rank_R_mp_rank_MM_optim_states.pt   stages 1 to 3, and BF16_Optimizer
//   layer_LL[-model_TT]-model_states.pt                a pipeline's layer
//   layer_L_expert_E_mp_rank_MM_model_states.pt        an expert of the L-th MoE layer
//   zero/                                              a Universal checkpoint's optimizer
//
// With Ulysses, releases before 0.20 put the sequence rank in the place of MM, although R counts
// all ranks and nothing is cut.
#pragma once

#include "formats/driver.h"

namespace reshard::deepspeed {

/// The numbers MM and R in the name of a rank's file.
struct RankName {
  int64_t model_rank = 0;
  /// This is unset for the model file of stages 0 to 2.
  std::optional<int64_t> data_rank;

  std::string model_file() const;
  std::string optimizer_file(std::string_view prefix) const;
};

/// The numbers LL and TT in the name of a layer's file.
struct LayerName {
  int64_t layer = 0;
  /// This is unset if the pipeline's topology has no tensor axis.
  std::optional<int64_t> tensor_rank;

  static std::optional<LayerName> parse(std::string_view name);
  std::string file() const;
};

std::string expert_file(int64_t layer, int64_t expert, int64_t model_rank);

bool is_model_file(std::string_view name);
/// Whether the name is one of those at the top of this file, or of what older releases wrote too.
bool is_deepspeed_file(std::string_view name);

/// What the names in a tag folder say about its checkpoint.
class TagFolder {
 public:
  explicit TagFolder(Folder folder);

  const Location& path() const { return folder_.path; }
  bool is_stage3() const { return is_stage3_; }
  bool is_universal() const { return folder_.has("zero"); }
  bool has_optimizer_files() const { return prefix_.has_value(); }
  const std::vector<LayerName>& layers() const { return layers_; }

  Location model_file(int64_t model_rank, int64_t data_rank = 0) const;
  Location optimizer_file(int64_t model_rank, int64_t data_rank) const;

  /// Lists the model files of all ranks, and if asked their optimizer files. Throws if any is
  /// missing, or if the folder has files of further ranks.
  std::vector<Location> rank_files(int64_t model_ranks, int64_t data_ranks,
                                   bool with_optimizer) const;

 private:
  RankName name_of(int64_t model_rank, int64_t data_rank) const;

  Folder folder_;
  int64_t sequence_ranks_ = 1;
  bool is_stage3_ = false;
  std::optional<std::string> prefix_;
  std::vector<LayerName> layers_;
};

}  // namespace reshard::deepspeed
