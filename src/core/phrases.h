// Words by which `verify` tells the kinds of errors apart, shared with the code that says them.
#pragma once

namespace reshard::phrases {

inline constexpr const char* kCrcMismatch = "CRC mismatch";
inline constexpr const char* kMastersDiffer = "do not round to";
inline constexpr const char* kDanglingPointer = "where there is no checkpoint";
inline constexpr const char* kZipMethod = "zip method";
inline constexpr const char* kExcludeHint = "leave it out with --exclude";

}  // namespace reshard::phrases
