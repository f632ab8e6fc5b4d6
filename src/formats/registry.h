#pragma once

#include "formats/format.h"

namespace reshard {

/// What every format finds in one folder. A file is offered on its own only if none claims it.
std::vector<Candidate> detect_all(const Folder& folder);

}  // namespace reshard
