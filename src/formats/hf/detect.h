#pragma once

#include "formats/format.h"

namespace reshard {

/// What save_pretrained writes: one weights file, or shards with an index.
std::vector<Candidate> detect_hf(const Folder& folder);

}  // namespace reshard
