#pragma once

#include "formats/format.h"
#include "reshard/options.h"

namespace reshard {

/// What every format finds in one folder. A file is offered on its own only if none claims it.
std::vector<Candidate> detect_all(const Folder& folder);

struct Target {
  Format format;
  /// As `--to` takes it, and as `inspect` gives it for the output.
  std::string_view name;
  Writer write;
};

std::span<const Target> all_targets();
std::vector<std::string> target_names();
std::string_view name_of(Format format);
std::optional<Format> parse_format(std::string_view name);

}  // namespace reshard
