// YAML as inert values. A tag is never acted on, and an alias is the value that it names.
#pragma once

#include <string_view>

#include "base/location.h"
#include "core/value.h"

namespace reshard {

/// The first document. Throws Malformed.
Document parse_yaml(std::string_view text);

Document read_yaml(const Location& path);

}  // namespace reshard
