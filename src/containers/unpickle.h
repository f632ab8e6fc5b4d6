// Reads a pickle as data. No library does: theirs all build live objects. Here a global is a pair
// of strings and a call only records its operands, so nothing is imported or run.
#pragma once

#include <functional>
#include <set>
#include <string_view>

#include "core/value.h"

namespace reshard {

/// The most that one pickle may occupy. A DCP of a million chunks has 150 MB of metadata.
inline constexpr int64_t kLargestPickle = int64_t{2} << 30;

/// The bytes ran out before STOP.
class PickleCutShort : public Malformed {
 public:
  PickleCutShort() : Malformed("truncated: the pickle ends before its STOP") {}
};

/// Gives the value for a persistent id.
using PersistentLoader = std::function<Value(Value id)>;

/// Reads one pickle from the front of `bytes`, and steps past it. Throws Malformed.
Value unpickle(std::string_view& bytes, Arena& arena, const PersistentLoader& load_persistent = {});

/// What loading the arena's pickles with Python would import, as "module.name".
std::set<std::string> global_names(const Arena& arena);

}  // namespace reshard
