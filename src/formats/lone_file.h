#pragma once

#include "formats/driver.h"

namespace reshard {

/// The files that, by their names, may each hold a whole model.
std::vector<Candidate> detect_files(const Folder& folder);

/// Any one torch.save or safetensors file.
Candidate lone_file(const Location& path);

}  // namespace reshard
