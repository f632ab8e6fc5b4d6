// How ZeRO shares a list of parameters out among data-parallel ranks, as one flat tensor each.
//
// Stages 1 and 2 lay the parameters end to end and cut that into equal, even slices. Stage 3 cuts
// each parameter by itself, and lays a rank's pieces end to end. Both pad with zeros.
#pragma once

#include "core/tensor.h"

namespace reshard::deepspeed {

/// The places of the parameters of one flat tensor.
class Partition {
 public:
  /// `gaps` counts the unused elements after each parameter in stages 1 and 2. It may be empty.
  Partition(Dims numels, const Dims& gaps, int64_t ranks, bool is_stage3);

  /// The length of each rank's slice, with its padding.
  int64_t slice_numel() const { return slice_numel_; }
  /// The length of a rank's slice without its final padding, which stages 1 and 2 may leave out.
  int64_t used_numel(int64_t rank) const;
  /// Where a parameter lies in a rank's slice, in stages 1 and 2: its start and its length.
  std::pair<int64_t, int64_t> fragment(size_t parameter, int64_t rank) const;

  /// Makes the flattened parameters from each rank's slice, which must have at least `used_numel`.
  std::vector<Tensor> join(std::span<const Tensor> slices) const;
  /// Makes one rank's padded slice from the parameters, which may have any shape.
  Tensor slice_of(std::span<const Tensor> parameters, int64_t rank) const;

 private:
  std::vector<Tensor> join_shares(std::span<const Tensor> slices) const;

  Dims numels_;
  /// Where each parameter starts: in the whole flat tensor, or in stage 3 in each rank's slice.
  Dims offsets_;
  bool is_stage3_;
  int64_t total_ = 0;
  int64_t slice_numel_ = 0;
};

/// The index of the parameter at each place in a flat tensor, under round_robin_gradients.
std::vector<size_t> round_robin_order(size_t parameters, int64_t ranks);

/// How many parameters each of a group's sub-groups has, in stage 3.
std::vector<size_t> sub_group_lengths(const Dims& numels, int64_t ranks, int64_t sub_group_size);

}  // namespace reshard::deepspeed
