// FSDP1's LOCAL files. Each wrapped module, which FSDP calls a unit, has one key
// "<module>._flat_param". That holds its parameters, flattened and end to end, sharded over the
// ranks.
//
// With use_orig_params each parameter starts at a multiple of 16 bytes, the buffer is padded to a
// multiple of the ranks, and the files also hold each rank's flat piece of each parameter under the
// parameter's name. So they give names and sizes, but in neither case shapes.
#pragma once

#include "containers/torch/rank_files.h"
#include "formats/fsdp/parameter_shapes.h"

namespace reshard {

bool has_flat_params(const RankFiles& ranks);

/// Rebuilds the model's state dict. A tensor that `shapes` does not determine is unreadable, with
/// an error that asks for --shapes.
StateDict unflatten_params(RankFiles& ranks, const ParameterShapes& shapes);

}  // namespace reshard
