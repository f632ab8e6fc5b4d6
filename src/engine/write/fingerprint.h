#pragma once

#include <string>

#include "core/plan.h"

namespace reshard {

/// Tells whether two processes are about to write the same files. It covers every file's name and
/// layout, and samples of the tensors, as two steps of one run differ in nothing else.
std::string fingerprint_of(const Plan& plan);

}  // namespace reshard
