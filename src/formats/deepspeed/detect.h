#pragma once

#include "formats/format.h"

namespace reshard {

/// Looks at a tag folder.
std::vector<Candidate> detect_deepspeed(const Folder& folder);

}  // namespace reshard
