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
  /// The names of its files, or of its folder, as far as they exist.
  std::vector<std::string> names;
  /// For kPerRank, these are the text around the rank in a name, and the number of ranks that the
  /// names imply.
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

Checkpoint read_fsdp(const FsdpSave& model, const std::optional<FsdpSave>& optimizer,
                     const ReadOptions& options);

/// Plans the SHARDED or the FULL save that accelerate and the Trainer load, under FSDP1 or FSDP2.
WritePlan write_fsdp(const FormatInfo& format, Checkpoint checkpoint, const WriteOptions& options);

/// Plans verl's files for each rank of an FSDP2 job.
WritePlan write_fsdp_ranks(const Checkpoint& source, const WriteOptions& options);

}  // namespace reshard
