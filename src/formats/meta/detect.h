// Llama as Meta publishes it: consolidated.NN.pth for each tensor-parallel rank, and params.json.
#pragma once

#include "formats/format.h"

namespace reshard {

std::vector<Candidate> detect_meta(const Folder& folder);

}  // namespace reshard
