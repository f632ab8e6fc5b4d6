#pragma once

#include "core/run.h"

namespace reshard {

/// Carries out `run` between two blocks of memory: its offsets count from `from` and from `to`,
/// and its source is not used. Throws if a checked cast overflows.
void copy_strided(Run run, const char* from, char* to);

}  // namespace reshard
