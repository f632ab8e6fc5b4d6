// The checks that `verify` runs. Those in files.cc look across files and need no assembled model.
// Those in values.cc read the tensors' values.
#pragma once

#include "containers/stored_files.h"
#include "engine/read/replicas.h"
#include "jobs/verify/findings.h"

namespace reshard {

/// Reports files of one kind that record different steps. Returns whether any two files had steps
/// to compare.
bool find_mixed_steps(std::span<const StoredFile> stored, Findings& findings);

/// Reports damaged files, and files whose names show them to be missing or surplus. `model` is null
/// if it could not be read.
void find_file_faults(const Located& located, std::span<const StoredFile> stored,
                      const Checkpoint* model, Findings& findings);

class ValueChecks {
 public:
  /// A tensor to check, with its name for messages.
  struct Subject {
    /// Which values that are not finite get only a note, and are not a problem.
    enum class Leniency : uint8_t { kNone, kInfinities, kAll };

    std::string name;
    Tensor tensor;
    Leniency leniency = Leniency::kNone;
    bool is_master = false;
  };

  ValueChecks(Scanner& scanner, Findings& findings) : scanner_(scanner), findings_(findings) {}

  void find_non_finite(std::span<const Subject> subjects);
  /// Checks that each master weight rounds to the weight that it is paired with, and looks for NaN
  /// and Inf in both.
  void compare_masters(std::span<const std::array<Subject, 2>> pairs);
  void compare_replicas(std::span<const ReplicaChecks::Check> checks);

 private:
  std::vector<NonFinite> count_in(std::span<const Scanner::Item> items);
  void add_count(NonFinite& count, Elements block);
  void report(const Subject& subject, const NonFinite& total);

  Scanner& scanner_;
  Findings& findings_;
  std::mutex mutex_;
};

}  // namespace reshard
