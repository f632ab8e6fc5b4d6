// Reads an iteration's folder in either of Megatron's formats.
#pragma once

#include "formats/driver.h"
#include "formats/megatron/shares.h"
#include "models/megatron/order.h"
#include "models/megatron/spelling.h"

namespace reshard {

/// Reads the `torch` format, which has a folder with a torch.save file for each model-parallel
/// rank. `rank_folders` are the folders that exist, in order. The first must have its file.
Checkpoint read_megatron_torch(const Location& folder, const std::vector<std::string>& rank_folders,
                               const ReadOptions& options);

/// Reads the `torch_dist` format, which is a DCP of whole, stacked tensors. The common state is in
/// common.pt or, from release 0.19 on, in an item of the DCP.
Checkpoint read_megatron_dist(const Location& folder, const ReadOptions& options);

/// Gives the parameters of `torch_dist` the names and the order that they had in the running model.
/// The `optimizer_name` of each is then its position in `stored`.
std::vector<Parameter> as_in_model(std::vector<Parameter> stored, Spelling spelling,
                                   FusedNormOrder norms = FusedNormOrder::kFirst);

/// Reads the distributed optimizer as `torch_dist` saves it by default from release 0.14 on: as the
/// flat buffers of each model-parallel rank, without names. To find each parameter's place, this
/// splits the weights among those ranks again.
void add_flat_state(Checkpoint& checkpoint, const std::map<std::string, Leaf>& items);

/// Copies what train_state.pt and run_config.yaml say into the checkpoint's `args`, which it
/// creates if there are none. Call it after `add_common_state`.
void add_run_files(Checkpoint& checkpoint, const PartsToRead& parts);

/// Unwraps a `torch_dist` item that is no tensor. Megatron saves each in a list of one.
inline Document item_of(const Leaf& leaf) {
  const Document list = leaf.value();
  return {list.arena, list.root.at(0)};
}

}  // namespace reshard
