// All formats that this build has.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// Lists the checkpoints that the drivers find in one folder. A file is offered as a checkpoint of
/// its own only if no driver claims it.
std::vector<Candidate> detect_all(const Folder& folder);

/// Every format that can be written. A target that has no `id` of its own is given one here.
std::span<const Target> all_targets();
std::vector<std::string> target_names();

/// Offers each file in the folder whose name suggests that it holds a whole model.
std::vector<Candidate> detect_files(const Folder& folder);

/// The candidate that reads one torch.save or safetensors file as a checkpoint.
Candidate lone_file(const Location& path);

}  // namespace reshard
