// The names under which FSDP state is saved. <i> counts models or optimizers and <r> ranks.
//
//            model                                  optimizer
//   SHARDED  pytorch_model_fsdp_<i>/                optimizer_<i>/
//   FULL     pytorch_model_fsdp[_<i>].bin           optimizer[_<i>].bin
//   per rank pytorch_model_fsdp[_<i>]_rank<r>.bin   optimizer[_<i>]_rank<r>.bin
//   verl     model_world_size_<w>_rank_<r>.pt       optim_world_size_<w>_rank_<r>.pt
//
// Before accelerate 0.25 the model's stem was pytorch_model.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// One saved model or optimizer.
struct FsdpSave {
  enum class Form : uint8_t { kSharded, kFull, kPerRank };

  Form form = Form::kSharded;
  int64_t index = 0;
  Location folder;
  /// Those that are there.
  std::vector<std::string> names;
  /// For kPerRank: what stands around the rank in a name, and how many ranks the names imply.
  std::string before_rank;
  std::string after_rank;
  int64_t least_ranks = 1;
  bool is_verl = false;

  Location path() const { return folder / names.front(); }
  Location path_of_rank(int64_t rank) const {
    return folder / (before_rank + std::to_string(rank) + after_rank);
  }
};

std::vector<FsdpSave> find_model_saves(const Folder& folder);
std::vector<FsdpSave> find_optimizer_saves(const Folder& folder);

}  // namespace reshard
