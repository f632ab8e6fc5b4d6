// The degrees to write for.
#pragma once

#include "formats/megatron/grid.h"
#include "models/megatron/args.h"
#include "reshard/options.h"

namespace reshard {

/// What was not asked for stays as a Megatron source has it, and is 1 for any other.
Grid target_grid(const Checkpoint& source, const ModelParallel& asked);

/// Throws, with the degrees that would do, unless the grid's divide the model.
/// Only tensors that are to be cut, as `is_cut` says, need a rule.
void require_fit(const Checkpoint& model, const Grid& grid, bool is_cut, Notes& notes);

void record_in_args(const Grid& grid, const Origin& source, ArgsEditor& args);

}  // namespace reshard
