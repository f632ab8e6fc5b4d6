#pragma once

#include "formats/format.h"

namespace reshard {

/// What accelerate, the Trainer and verl save of an FSDP model.
std::vector<Candidate> detect_fsdp(const Folder& folder);

}  // namespace reshard
