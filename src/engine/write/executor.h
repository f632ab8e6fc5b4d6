// Carries out a plan, in a fixed amount of memory whatever the size of the tensors.
#pragma once

#include "core/plan.h"
#include "engine/ranks/process_group.h"
#include "storage/files.h"

namespace reshard {

struct ExecutionOptions {
  bool sync = false;
  /// Whether to sync each file, read it from the disk again and check it.
  bool read_back = false;
  /// Whether to only compare existing files, which must have the right sizes, with the plan.
  /// `kept_files` then lists those that match.
  bool only_compares = false;
  /// The size of a window, or zero to pick one for each file. The output never depends on it.
  int64_t window_bytes = 0;

  /// Called with each file once this job has created it. In a store that writes only from front to
  /// back, that is just before the file appears, which a throw prevents. Several threads may call
  /// it at once.
  std::function<void(const Location&)> on_created = [](const Location&) {};

  /// The ranks that carry out the other parts of the plan, with which checksums are pooled.
  ProcessGroup processes;
};

struct ExecutionReport {
  /// The input bytes whose CRC was checked and right, and those that no CRC covered.
  int64_t checked_bytes = 0;
  int64_t unchecked_bytes = 0;

  /// The files that were already there with the right data.
  std::vector<std::string> kept_files;
  std::vector<std::string> notes;
};

/// Says where to write an output. A file that is already there must have the output's size.
using Placer = std::function<Location(const Output&)>;

ExecutionReport execute(const Plan& plan, const Placer& place, const ExecutionOptions& options,
                        const Context& context);

/// Opens every header that `execute` would, and writes nothing.
void dry_execute(const Plan& plan, const Context& context);

/// A text by which processes check that they are about to write the same files. It covers every
/// file's name and layout, and samples of the tensors, which alone tell two steps of a run apart.
std::string fingerprint_of(const Plan& plan);

}  // namespace reshard
