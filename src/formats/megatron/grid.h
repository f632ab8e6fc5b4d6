// Which model-parallel ranks a Megatron run has, and what their folders are called.
#pragma once

#include "state/settings.h"

namespace reshard {

inline constexpr const char* kRankFileName = "model_optim_rng.pt";
inline constexpr const char* kBuffersFileName = "distrib_optim.pt";
/// The key in Checkpoint::templates of the number of elements in the weights as they were read. It
/// shows a writer whether any were left out or padded since.
inline constexpr const char* kElementsTemplate = "elements";

/// The degrees of tensor, pipeline, virtual pipeline, expert and expert tensor parallelism.
struct Grid {
  /// One model-parallel rank. A stage's ranks are divided in one way for the experts, and in
  /// another for the dense parameters.
  struct Rank {
    int64_t stage = 0;
    int64_t tensor = 0;
    int64_t expert = 0;
    int64_t expert_tensor = 0;
    /// These are false if an earlier rank of the stage holds the same dense parameters, or experts.
    bool is_first_with_dense = true;
    bool is_first_with_experts = true;
  };

  int64_t tp = 1;
  int64_t pp = 1;
  int64_t vpp = 1;
  int64_t ep = 1;
  int64_t etp = 1;
  /// The number of layers on each virtual stage, in the layers' order. It is empty if unknown.
  Dims stage_layers;
  /// The virtual stage that has multi-token prediction, if the args put it on one.
  std::optional<size_t> mtp_stage;

  static Grid in_args(const Settings& args);

  /// The ranks that save a file.
  std::vector<Rank> saving_ranks() const;
  /// The ranks that load a file. They are more than those that save if neither tp nor etp × ep
  /// divides the other.
  std::vector<Rank> loading_ranks() const;
  std::string folder_of(const Rank& rank) const;
  /// A folder's name lacks the expert tensor rank, so that must follow from the tensor rank.
  bool has_folder_for_each_rank() const { return tp % etp == 0; }
  void record_in(Origin& origin) const;
};

}  // namespace reshard
