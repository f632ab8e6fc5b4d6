#pragma once

#include "formats/format.h"

namespace reshard {

std::vector<Candidate> detect_modelscope(const Folder& folder);

}  // namespace reshard
