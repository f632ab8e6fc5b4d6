// torchtune saves transformers' weights as hf_model_<number>_<epoch>.pt. The numbers count from 1,
// and no index lists them.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// The files of each epoch are one checkpoint.
std::vector<Candidate> detect_torchtune(const Folder& folder);

}  // namespace reshard
