// Bounds the work of a regular expression that comes from a file. Even without backtracking,
// std::regex makes a copy of a group for each repetition, follows those copies by recursion, and
// runs a whole search for each lookahead.
#pragma once

#include <cstdint>
#include <string_view>

namespace reshard {

/// Gives the length of an expression once its counted repetitions are written out. Matching takes
/// time in proportion to that. Throws Malformed for an expression that exceeds a limit, or that
/// std::regex would read otherwise than Python does.
int64_t expression_weight(std::string_view expression);

}  // namespace reshard
