#pragma once

#include "formats/format.h"

namespace reshard {

/// A folder that is itself a DCP.
std::vector<Candidate> detect_dcp(const Folder& folder);

}  // namespace reshard
