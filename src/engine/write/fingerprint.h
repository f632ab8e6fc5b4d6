#pragma once

#include "core/plan.h"

namespace reshard {

/// A text by which processes check that they are about to write the same files. It covers every
/// file's name and layout, and samples of the tensors, which alone tell two steps of a run apart.
std::string fingerprint_of(const Plan& plan);

}  // namespace reshard
