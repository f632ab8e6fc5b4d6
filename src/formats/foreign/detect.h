#pragma once

#include "formats/format.h"

namespace reshard {

/// The checkpoints of frameworks that have no reader. Their files are ordinary torch.save files and
/// DCPs that hold pieces of tensors, so they are claimed here and refused, rather than misread.
std::vector<Candidate> detect_foreign(const Folder& folder);

}  // namespace reshard
