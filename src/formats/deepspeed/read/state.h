// The optimizer files of one model-parallel rank, joined over the data-parallel ranks.
#pragma once

#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/files.h"

namespace reshard::deepspeed {

/// Gives `rank`, whose model file is its template, the optimizer's groups. Returns the trainable
/// parameters with their optimizer names, master copies and slots.
std::vector<Parameter> read_zero_state(const TagFolder& tag, int64_t model_rank, Checkpoint& rank);

/// The groups of a torch.optim state dict whose parameters are the flat tensors of `layout`. Their
/// members are in the optimizer's own order.
Optimizer groups_for(const Document& param_groups, const Settings& model_file, bool is_dealt);

/// The groups of a save whose optimizer was not read, without their settings. Empty if its model
/// file does not tell them.
std::vector<OptimizerGroup> bare_groups_of(const Checkpoint& save);

}  // namespace reshard::deepspeed
