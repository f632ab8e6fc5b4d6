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
  bool sync = false;
  /// Syncs, then reads each file from the disk again and checks it.
  bool read_back = false;
  /// Writes nothing. The files must be there in their sizes, and `kept_files` counts the right
  /// ones.
  bool only_compares = false;
  /// Zero picks a size for each file. The output never depends on it.
  int64_t window_bytes = 0;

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
using Placer = std::function<Location(const Output&)>;

ExecutionReport execute(const Plan& plan, const Placer& place, const ExecutionOptions& options,
                        const Context& context);

/// Opens every header that `execute` would, and writes nothing.
void dry_execute(const Plan& plan, const Context& context);

}  // namespace reshard
