// YAML as inert values. A tag is never acted on, and an alias is the value that it names.
#pragma once

#include <filesystem>
#include <string_view>

#include "core/value.h"

namespace reshard {

/// The first document. Throws Malformed.
Document parse_yaml(std::string_view text);

Document read_yaml(const std::filesystem::path& path);

}  // namespace reshard
