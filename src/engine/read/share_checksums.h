#pragma once

#include "engine/ranks/process_group.h"
#include "engine/read/checksum_tracker.h"

namespace reshard {

/// Where several ranks have each read a part of a record, gives all their sums to one of them. So
/// a process group checks what one process would, and need not read it twice.
void share_checksums(ChecksumTracker& tracker, const ProcessGroup& processes);

}  // namespace reshard
