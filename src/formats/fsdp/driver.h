// What accelerate and the Trainer save of a model under FSDP, and verl's files for each rank.
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kFsdpFormat{
    .name = "fsdp", .keeps_wrappers = true, .is_of_accelerate = true};
inline constexpr FormatInfo kFsdpFullFormat{
    .name = "fsdp-full", .keeps_wrappers = true, .is_of_accelerate = true};
inline constexpr FormatInfo kFsdpRanksFormat{.name = "fsdp-ranks", .is_of_accelerate = true};
inline constexpr FormatInfo kFsdpLocalFormat{.name = "fsdp-local", .is_of_accelerate = true};

FormatDriver fsdp_driver();

}  // namespace reshard
