// Reads and writes JSON with Python's NaN and Infinity, and with keys in their order.
#pragma once

#include "base/location.h"
#include "core/value.h"

namespace reshard {

/// Parses UTF-8 text. Throws Malformed if it is not JSON.
Document parse_json(std::string_view text);

Document read_json(const Location& path);
/// Throws unless the file is valid JSON. It streams the file and builds nothing.
void check_json(const Location& path);

/// Converts text to UTF-8. It may be in UTF-16 or UTF-32, as PowerShell writes; so may JSON files.
std::string decode_text(std::string_view bytes);

enum class JsonStyle : uint8_t {
  kCompact,
  kIndented,  ///< With a final newline, and in ASCII, which no terminal can misread.
};

std::string to_json(Value value, JsonStyle style);

}  // namespace reshard
