// The checks of `verify` that read tensors' values.
#pragma once

#include "engine/read/replicas.h"
#include "jobs/verify/findings.h"

namespace reshard {

class ValueChecks {
 public:
  struct Subject {
    /// What is only worth a note.
    enum class Leniency : uint8_t { kNone, kInfinities, kAll };

    std::string name;
    Tensor tensor;
    Leniency leniency = Leniency::kNone;
    bool is_master = false;
  };

  ValueChecks(Scanner& scanner, Findings& findings) : scanner_(scanner), findings_(findings) {}

  void find_non_finite(std::span<const Subject> subjects);
  /// Each pair is a master weight and the model's. Looks for NaN and Inf in both too.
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
