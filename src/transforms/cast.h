// --dtype and --dtype-of. A cast changes the precision of a model, and never which model it is.
#pragma once

#include <functional>

#include "core/checkpoint.h"
#include "reshard/options.h"

namespace reshard {

struct CastPolicy {
  enum class Kind : uint8_t {
    /// For a target without master weights. If the source has some, the weights are made of those.
    kWeights,
    /// The master weights stay as they are, and the weights are rounded from them anew.
    kMixedPrecision,
    /// Every floating tensor is cast, and may overflow. This is for comparing.
    kEverything,
  };

  Kind kind = Kind::kWeights;
  /// The model that --like names, whose config.json stands in for a missing one. May be null.
  const Checkpoint* base = nullptr;
};

inline bool asks_for_cast(const Selection& selection) {
  return selection.dtype || !selection.dtype_of.empty();
}

/// Adds notes on what stays as it is, and a warning for each glob that matches nothing. A glob may
/// match a tensor's stored name, or the name that `new_name` makes of it.
void cast_checkpoint(Checkpoint& checkpoint, const Selection& selection, const CastPolicy& policy,
                     const std::function<std::string(const std::string&)>& new_name);

}  // namespace reshard
