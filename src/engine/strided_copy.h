#pragma once

#include "core/run.h"

namespace reshard {

/// Carries out `run` between two blocks of memory: its offsets count from `from` and from `to`,
/// and its source is not used. Returns the number of values that overflowed in a cast.
int64_t copy_strided(Run run, const char* from, char* to);

}  // namespace reshard
