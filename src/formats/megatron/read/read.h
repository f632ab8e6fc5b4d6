// Reads an iteration's folder in either of Megatron's formats.
#pragma once

#include "formats/driver.h"
#include "formats/megatron/shares.h"

namespace reshard {

/// Reads the `torch` format, which has a folder with a torch.save file for each model-parallel
/// rank. `rank_folders` are the folders that exist, in order. The first must have its file.
Checkpoint read_megatron_torch(const Location& folder, const std::vector<std::string>& rank_folders,
                               const ReadOptions& options);

/// Works out the degrees of a `torch` checkpoint without `args`, as conversion scripts write them.
/// `first` is what the first of `rank_folders` holds.
Grid infer_grid(std::span<const std::string> rank_folders, const Chunks& first,
                std::optional<int64_t> recorded_tensor_ranks, Checkpoint& checkpoint);

/// Reads the `torch_dist` format, which is a DCP of whole, stacked tensors. The common state is in
/// common.pt or, from release 0.19 on, in an item of the DCP.
Checkpoint read_megatron_dist(const Location& folder, const ReadOptions& options);

/// Reads the distributed optimizer as `torch_dist` saves it by default from release 0.14 on: as the
/// flat buffers of each model-parallel rank, without names. To find each parameter's place, this
/// splits the weights among those ranks again. `live` has the checkpoint's parameters in the same
/// order, under the names that the running model had.
void add_flat_state(Checkpoint& checkpoint, const Checkpoint& live,
                    const std::map<std::string, Leaf>& items);

/// Unwraps a `torch_dist` item that is no tensor. Megatron saves each in a list of one.
inline Document item_of(const Leaf& leaf) {
  const Document list = leaf.value();
  return {list.arena, list.root.at(0)};
}

}  // namespace reshard
