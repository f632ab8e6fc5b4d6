// Turns a general hint into one that can be followed word for word.
#pragma once

#include "core/state_dict.h"

namespace reshard {

/// For an error of the cause kUnreadableTensor, this gives the patterns that leave out every
/// unreadable one of `tensors`. If none of those is at fault, the hint becomes `otherwise`.
Error with_exact_exclusions(const Error& error, std::span<const NamedTensor> tensors,
                            Message otherwise);

}  // namespace reshard
