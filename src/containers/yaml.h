// YAML as inert values. A tag is never acted on, and an alias is the value that it names.
#pragma once

#include "base/location.h"
#include "core/value.h"

namespace reshard {

/// The limits on a YAML file. They count each alias as a copy of the value that it names, so that
/// a few aliases cannot stand for more than any job could walk through.
inline constexpr int64_t kLargestYaml = int64_t{16} << 20;
inline constexpr int64_t kMostYamlValues = 200'000;
inline constexpr int kDeepestYaml = 200;

/// Parses the first document in the text. Throws Malformed.
Document parse_yaml(std::string_view text);

Document read_yaml(const Location& path);

/// Writes dicts, lists, texts, numbers, truth values and None. Throws Malformed for anything else,
/// and for a value that is too large to be read back.
std::string to_yaml(Value value);

}  // namespace reshard
