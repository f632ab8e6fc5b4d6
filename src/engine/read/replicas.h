// Compares the copies that ranks saved of the same elements.
#pragma once

#include <unordered_map>

#include "base/worker_pool.h"
#include "core/state_dict.h"
#include "engine/read/gather.h"
#include "kernels/compare.h"

namespace reshard {

/// Whether two tensors have one dtype, one shape and the same bits.
bool are_identical(const Tensor& left, const Tensor& right);
/// Whether `narrow` is `wide` rounded to another dtype. Both must be floating.
bool is_rounding_of(const Tensor& narrow, const Tensor& wide);

/// Whether a tensor is a constant or a repeated pattern, as fresh norms and biases are. Two ranks
/// can hold the same part of such a tensor by chance. It goes by samples from both ends.
bool is_repetitive(const Tensor& tensor);
/// Throws if copies of the tensor differ where they must not.
void require_equal_replicas(const NamedTensor& named);

/// Wraps each tensor so that its replicas are compared when it is first read.
std::vector<NamedTensor> with_replicas_checked(std::vector<NamedTensor> tensors);

/// Collects the replicas behind many tensors, so that each pair is compared only once.
class ReplicaChecks {
 public:
  struct Check {
    std::string name;
    const Replica* replica = nullptr;

    /// Says where the copies lie, and by how much they differ.
    std::string describe(const Difference& difference) const;
  };

  /// Adds the replicas that `tensor` is made from, unless they were added before.
  void add(const Tensor& tensor, const std::string& name);

  /// Removes and returns the checks that are pending.
  std::vector<Check> take() { return std::exchange(pending_, {}); }

  /// Runs the pending checks. A difference is an error, unless the copies may differ or
  /// `take_first` is set. It is then returned as a note.
  std::vector<std::string> run(WorkerPool& pool, const std::function<Gatherer&(int)>& gatherer_of,
                               bool take_first);

 private:
  std::vector<Check> pending_;
  /// The tensors are kept, so that a later one cannot have the address of an earlier one.
  std::unordered_map<const void*, Tensor> seen_;
};

}  // namespace reshard
