// JSON as Python writes it, which includes NaN and Infinity, to and from Values. Keys keep their
// order.
#pragma once

#include <string>

#include "base/location.h"
#include "core/value.h"

namespace reshard {

/// Throws Malformed.
Document parse_json(std::string_view text);

Document read_json(const Location& path);
/// Throws unless `read_json` would succeed. A large file, such as a tokenizer, is only streamed.
void check_json(const Location& path);

/// Text as UTF-8. It may also be in UTF-16 or UTF-32, as PowerShell writes it. JSON files may too.
std::string decode_text(std::string_view bytes);

enum class JsonStyle : uint8_t {
  kCompact,
  kIndented,  ///< With a final newline, and in ASCII, which no terminal can misread.
};

std::string to_json(Value value, JsonStyle style);

}  // namespace reshard
