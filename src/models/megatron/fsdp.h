// Megatron-FSDP saves a plain DCP, in the format that it calls `fsdp_dtensor`:
//
//   model.module.<name>                                 the float32 master weights
//   optimizer.state.module.module.module.<name>.<slot>
//   optimizer.param_to_group_meta.module.module.module.<name>.<setting>
//
// The weight of a gated linear_fc1 is saved as `weight_w` and `weight_v`, and the inputs of a delta
// net in their sections. Readers keep these names, since digests go by them.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

bool is_of_megatron_fsdp(const Checkpoint& checkpoint);

/// Gives such a save the names and the fused tensors of the model. Any other stays as it is.
void undo_megatron_fsdp(Checkpoint& checkpoint);

}  // namespace reshard
