// Which model-parallel ranks a Megatron run has, and what their folders are called.
#pragma once

#include "core/checkpoint.h"
#include "state/settings.h"

namespace reshard {

inline constexpr const char* kRankFileName = "model_optim_rng.pt";
inline constexpr const char* kBuffersFileName = "distrib_optim.pt";
/// The template with the number of elements in a source's weights. It shows whether a job has left
/// any out or padded any.
inline constexpr const char* kElementsTemplate = "elements";

struct Grid {
  /// The ranks of a stage form one grid for the experts, and another for all else.
  struct Rank {
    int64_t stage = 0;
    int64_t tensor = 0;
    int64_t expert = 0;
    int64_t expert_tensor = 0;
    /// False where an earlier rank of the stage holds the same.
    bool is_first_with_dense = true;
    bool is_first_with_experts = true;
  };

  int64_t tp = 1;
  int64_t pp = 1;
  int64_t vpp = 1;
  int64_t ep = 1;
  int64_t etp = 1;
  /// How many each virtual stage has, in the order of the layers. Empty if that is not known.
  Dims stage_layers;

  static Grid in_args(const Settings& args);

  /// Those that save.
  std::vector<Rank> saving_ranks() const;
  /// Those that ask for a file on loading: more, where neither grid's size divides the other's.
  std::vector<Rank> loading_ranks() const;
  std::string folder_of(const Rank& rank) const;
  /// A folder's name lacks the place among an expert's tensor ranks, which must follow from it.
  bool has_folder_for_each_rank() const { return tp % etp == 0; }
  void record_in(Origin& origin) const;
};

}  // namespace reshard
