// The zip container (PKWARE's APPNOTE 6.3). We need offsets rather than streams, so no library
// fits.
//
//   for each record:  local header (30 bytes, name, extra) | data | optional descriptor
//   for each record:  directory entry (46 bytes, name, extra, comment)
//   optional zip64 end record (56) and its locator (20)
//   end record (22, comment)
#pragma once

#include <cstdint>
#include <string_view>

namespace reshard::zip {

inline constexpr std::string_view kLocalMagic = "PK\3\4";
inline constexpr std::string_view kDescriptorMagic = "PK\7\10";
inline constexpr std::string_view kEntryMagic = "PK\1\2";
inline constexpr std::string_view kEnd64Magic = "PK\6\6";
inline constexpr std::string_view kLocatorMagic = "PK\6\7";
inline constexpr std::string_view kEndMagic = "PK\5\6";

inline constexpr int64_t kLocalBytes = 30;
inline constexpr int64_t kEntryBytes = 46;
inline constexpr int64_t kEnd64Bytes = 56;
inline constexpr int64_t kLocatorBytes = 20;
inline constexpr int64_t kEndBytes = 22;

inline constexpr int64_t kLocalCrcAt = 14;
inline constexpr int64_t kEntryCrcAt = 16;

inline constexpr uint16_t kStored = 0;
inline constexpr uint16_t kDeflated = 8;

/// The value of a 32-bit field whose real value is in the zip64 extra field.
inline constexpr uint32_t kSeeZip64 = 0xFFFFFFFF;
inline constexpr uint16_t kZip64ExtraId = 1;

}  // namespace reshard::zip
