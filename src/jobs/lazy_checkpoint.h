// A checkpoint for callers that pick tensors by name. The optimizer is opened on first use.
#pragma once

#include "jobs/locate/read.h"
#include "storage/input_file.h"

namespace reshard {

class LazyCheckpoint {
 public:
  /// One part's tensors, under the names that `merge` writes.
  struct Tensors {
    std::vector<NamedTensor> in_order;
    std::unordered_map<std::string, Tensor> by_name;
  };

  LazyCheckpoint(const Location& path, const SourceOptions& options);

  const Origin& origin() const { return checkpoint_.origin; }
  const Tensors& tensors(Part part);

  /// The whole checkpoint, under the names that `merge` writes.
  Checkpoint whole(bool with_optimizer) const;

 private:
  Checkpoint open(PartsToRead::Need optimizer, bool with_masters = false) const;

  Located located_;
  ReadOptions options_;
  /// A part that is opened later must be of the same save as the weights.
  InputWatch watch_;
  Checkpoint checkpoint_;
  std::mutex mutex_;
  std::array<std::optional<Tensors>, 3> parts_;
};

}  // namespace reshard
