// Casts and sign changes on packed elements. No pointer here has to be aligned.
#pragma once

#include "core/run.h"

namespace reshard {

/// The most elements that `apply` takes at once; that many stay in the first-level cache.
inline constexpr int64_t kElementwiseBatch = 1024;

/// Applies `step` to `count` elements. Returns how many finite values were too large for the new
/// type. The two ranges must not overlap.
int64_t apply(const Step& step, const char* from, char* to, int64_t count);

}  // namespace reshard
