// YAML as inert values. A tag is never acted on, and an alias is the value that it names.
#pragma once

#include "base/location.h"
#include "core/value.h"

namespace reshard {

/// Parses the first document in the text. Throws Malformed.
Document parse_yaml(std::string_view text);

Document read_yaml(const Location& path);

/// Writes dicts, lists, texts, numbers, truth values and None. Throws Malformed for anything else.
std::string to_yaml(Value value);

}  // namespace reshard
