// The casts that a Selection asks for. A cast changes a model's precision, and never which model it
// is.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

struct CastPolicy {
  enum class Kind : uint8_t {
    /// For a target without master weights. If the source has some, the weights are cast from
    /// those.
    kWeights,
    /// The master weights stay as they are, and the weights are rounded from them anew.
    kMixedPrecision,
    /// Every floating tensor is cast, and may overflow. This is for comparing.
    kEverything,
  };

  Kind kind = Kind::kWeights;
  /// The base model, whose config.json is used if the checkpoint has none. It may be null.
  const Checkpoint* base = nullptr;
  /// Whether the target refuses a type for single tensors, so that no note may suggest one.
  bool has_one_dtype = false;
};

inline bool asks_for_cast(const Selection& selection) {
  return selection.dtype || !selection.dtype_of.empty();
}

/// Casts the tensors as `selection` asks. Adds notes on those that keep their type, and a warning
/// for each glob that matches nothing. A glob may match a tensor's stored name, or the name that
/// `new_name` makes of it.
void cast_checkpoint(Checkpoint& checkpoint, const Selection& selection, const CastPolicy& policy,
                     const std::function<std::string(const std::string&)>& new_name);

}  // namespace reshard
