#pragma once

#include "formats/format.h"
#include "reshard/options.h"

namespace reshard {

/// What every format finds in one folder. A file is offered on its own only if none claims it.
std::vector<Candidate> detect_all(const Folder& folder);

std::span<const Target> all_targets();
const Target& target_of(Format format);
std::vector<std::string> target_names();
std::string_view name_of(Format format);
std::optional<Format> parse_format(std::string_view name);

}  // namespace reshard
