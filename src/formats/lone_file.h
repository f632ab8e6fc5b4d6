#pragma once

#include "formats/driver.h"

namespace reshard {

/// Offers each file in the folder whose name suggests that it holds a whole model.
std::vector<Candidate> detect_files(const Folder& folder);

/// The candidate that reads one torch.save or safetensors file as a checkpoint.
Candidate lone_file(const Location& path);

}  // namespace reshard
