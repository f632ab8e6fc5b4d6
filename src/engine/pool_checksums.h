#pragma once

#include "engine/checksum_ledger.h"
#include "engine/team.h"

namespace reshard {

/// Where several ranks have each read a part of a record, gives all their sums to one of them. So
/// a team checks what one process would, and need not read it twice.
void pool_checksums(ChecksumLedger& ledger, const Team& team);

}  // namespace reshard
