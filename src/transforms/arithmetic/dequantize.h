// Turns quantized weights back into plain ones.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Replaces the codes and scales of each known scheme by the weight that they stand for. That gets
/// `dtype`, or else the type that the model computes in. If no quantized weight is left,
/// `quantization_config` is removed from the config.
///
/// The weights of any other scheme that the config names become unreadable, with an error that
/// names it. So a job can still leave them out.
void dequantize(Checkpoint& checkpoint, std::optional<DType> dtype);

/// Whether a cast to this type dequantizes. One to another 8-bit type would need new scales.
inline bool dequantizes(std::optional<DType> dtype) {
  return dtype && is_floating(*dtype) && width_of(*dtype) > 1;
}

bool is_quantized(const Checkpoint& checkpoint);

/// Throws if any weight is still quantized. `job` says what cannot be done with it.
void require_unquantized(const Checkpoint& checkpoint, std::string_view job);

}  // namespace reshard
