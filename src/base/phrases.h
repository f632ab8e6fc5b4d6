// Words that several errors share. `verify` tells the kinds of errors apart by some of them.
#pragma once

namespace reshard::phrases {

inline constexpr const char* kCrcMismatch = "CRC mismatch";
inline constexpr const char* kMastersDiffer = "do not round to";
inline constexpr const char* kDanglingPointer = "where there is no checkpoint";
inline constexpr const char* kZipMethod = "zip method";
inline constexpr const char* kExcludeHint = "leave it out with --exclude";
inline constexpr const char* kModelOrderHint =
    "if the optimizer was given model.parameters(), pass --optimizer-order model; otherwise ";
inline constexpr const char* kWeightsOnlyHint = "pass --part model, or --no-optimizer to convert";

}  // namespace reshard::phrases
