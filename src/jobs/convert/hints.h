// Turns a general hint into one that can be followed word for word.
#pragma once

#include "core/state_dict.h"

namespace reshard {

/// If `error` says only that a tensor can be excluded, this gives the options that leave out every
/// unreadable one of `tensors`. If none of those is at fault, the hint becomes `otherwise`.
Error with_exact_exclusions(const Error& error, std::span<const NamedTensor> tensors,
                            std::string otherwise);

bool suggests_exclusion(const Error& error);

}  // namespace reshard
