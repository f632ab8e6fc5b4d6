// Master weights as Megatron's optimizers save them.
//
// With --use-precision-aware-optimizer and bfloat16 weights, Transformer Engine keeps only the low
// half of each master weight, as a signed remainder. The high half is in the weight itself:
//
//   master bits = (bfloat16 bits << 16) + remainder
//
// `dp_reshardable` saves the remainders as int16. The other forms save the same numbers as float32.
#pragma once

#include "state/settings.h"

namespace reshard {

/// If the parameters' master weights are only remainders, rebuilds the float32 ones and returns
/// true. `args` do not record which they are, so this may read a sample.
bool rebuild_masters(std::span<Parameter* const> parameters, const Settings& args,
                     const std::string& where);

/// State that was placed by position is right only if the master copy rounds to the weight. This
/// makes the first read of the state check that. A weight that `was_quantized` need only be close.
void check_against_master(Parameter& parameter, const std::string& where,
                          bool was_quantized = false);

}  // namespace reshard
