#pragma once

#include "formats/format.h"

namespace reshard {

/// Looks at the folder of one iteration.
std::vector<Candidate> detect_megatron(const Folder& folder);

}  // namespace reshard
