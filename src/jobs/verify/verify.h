// Finds all that is wrong with a checkpoint, in one pass.
#pragma once

#include "engine/read/scanner.h"
#include "jobs/locate/locate.h"

namespace reshard {

struct Problem {
  enum class Kind : uint8_t {
    kMissing,
    kSurplus,
    kUnreadable,
    kDamaged,
    kMixed,
    kChecksum,
    kReplicas,
    kMaster,
    kNotFinite,
  };

  Kind kind = Kind::kDamaged;
  Error error;
  /// Empty if it is not about one tensor.
  std::string tensor;
};

struct Verdict {
  fs::path path;
  std::string format;
  bool is_quick = false;
  int64_t files = 0;
  int64_t tensors = 0;
  int64_t checked_bytes = 0;
  int64_t unchecked_bytes = 0;
  std::vector<Problem> problems;
  /// What could not be checked, and why.
  std::vector<Note> unchecked;
  std::vector<Note> notes;
};

/// Throws only if there is no checkpoint that could be checked. The ranks of a process group share
/// the tensors' data out, and all get the whole verdict.
Verdict verify(const fs::path& checkpoint, const SourceOptions& options, bool is_quick,
               const ScanSettings& settings, const ProcessGroup& processes = {});

/// The same for a checkpoint that is already found.
Verdict verify(const Located& located, const ReadOptions& options, bool is_quick,
               const ScanSettings& settings);

}  // namespace reshard
