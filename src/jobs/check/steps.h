// Finds files that record different training steps, and so cannot belong to one save.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "core/tensor.h"

namespace reshard {

/// Collects, file by file, the values of one kind of step counter.
class StepCounts {
 public:
  struct Mixture {
    /// The error, which lists the files of each step.
    Error error;
    std::vector<std::vector<std::string>> files_by_step;
    /// Set if too few counters differ to rule out that some layers were skipped at times.
    bool may_be_chance = false;
  };

  void add(const std::string& file, double step);
  /// Reads a counter that is a tensor, and adds it for the file that holds it.
  void add(const Tensor& counter);

  size_t files() const { return steps_.size(); }
  /// Describes how the files disagree. Unset if they agree, or if the counters within one file
  /// differ too, since the counters then say nothing about the save.
  std::optional<Mixture> mixture(std::string_view counter) const;

 private:
  std::mutex mutex_;
  std::map<std::string, std::multiset<double>> steps_;
};

}  // namespace reshard
