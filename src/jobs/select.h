// Which tensors of a checkpoint are written, under which names and in which type.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jobs/job.h"

namespace reshard {

enum class Part : uint8_t { kModel, kMaster, kOptimizer };

struct Selection {
  /// Globs, matched against a name as it is stored and as it would be written.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  /// Removed in turn from the names that start with them.
  std::vector<std::string> strip_prefixes;
  bool keep_wrappers = false;
  std::optional<DType> dtype;
};

/// Throws if that leaves nothing, or two tensors with one name.
std::vector<NamedTensor> select_tensors(const Checkpoint& checkpoint, Part part,
                                        const Selection& selection, Job& job);

}  // namespace reshard
