// Master weights as Megatron's optimizers save them.
//
// With --use-precision-aware-optimizer and bfloat16 weights, Transformer Engine keeps only the low
// half of each master weight, as a signed remainder. The high half is in the weight itself:
//
//   master bits = (bfloat16 bits << 16) + remainder
//
// `dp_reshardable` saves the remainders as int16. The other forms save the same numbers as float32.
#pragma once

#include <span>
#include <string>

#include "core/checkpoint.h"
#include "state/settings.h"

namespace reshard {

/// If these parameters have remainders for master weights, rebuilds the float32 ones and returns
/// true. `args` do not record that, so it may read a sample.
bool rebuild_masters(std::span<Parameter* const> parameters, const Settings& args,
                     const std::string& where);

/// State that was placed by position is right only if the master copy rounds to the weight. This
/// makes reading any of it check that first. A weight that `was_quantized` must only be close.
void vouch_by_master(Parameter& parameter, const std::string& where, bool was_quantized = false);

}  // namespace reshard
