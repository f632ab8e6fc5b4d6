// Carries out a plan, in a fixed amount of memory whatever the size of the tensors.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/plan.h"
#include "engine/ranks/process_group.h"
#include "reshard/options.h"
#include "storage/files.h"

namespace reshard {

struct ExecutionOptions {
  /// Zero picks a number for this machine.
  int threads = 0;
  bool checksums = true;
  /// Takes the first of replicas that differ, instead of refusing.
  bool first_replica = false;
  bool sync = false;
  /// Syncs, then reads each file from the disk again and checks it.
  bool read_back = false;
  /// Writes nothing. The files must be there in their sizes, and `kept_files` counts the right
  /// ones.
  bool only_compares = false;
  /// Zero picks a size for each file. The output never depends on it.
  int64_t window_bytes = 0;
  /// Called now and then on the caller's thread. Throwing from it stops the job.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
  /// The ranks that carry out the other parts of the plan, with which checksums are pooled.
  ProcessGroup processes;
};

struct ExecutionReport {
  /// Input bytes whose CRC was right, and those that no CRC vouches for.
  int64_t checked_bytes = 0;
  int64_t unchecked_bytes = 0;

  /// The files that were already there, with all of their data.
  int64_t kept_files = 0;
  std::vector<std::string> notes;
};

/// Says where to write an output. A file that is already there must have the output's size.
using Placer = std::function<fs::path(const Output&)>;

ExecutionReport execute(const Plan& plan, const Placer& place, const ExecutionOptions& options);

/// Opens every header that `execute` would, and writes nothing.
void dry_execute(const Plan& plan, const ExecutionOptions& options);

}  // namespace reshard
