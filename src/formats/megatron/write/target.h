// A model made ready to be written for Megatron: spelled, padded, and with `args` that say so.
#pragma once

#include "formats/driver.h"
#include "formats/megatron/grid.h"
#include "models/megatron/names.h"

namespace reshard {

struct MegatronTarget {
  Checkpoint model;
  Grid grid;
  Spelling spelling = Spelling::kLocal;
  /// Whether each rank has just the tensors that it had in a source of the same format and release.
  bool has_saved_layout = false;
};

/// Throws for degrees that do not divide the model, and for an optimizer that Megatron could not
/// resume. The names are those that the format stores.
MegatronTarget prepare_for_megatron(Checkpoint source, const WriteOptions& options, bool is_dist,
                                    WritePlan& result);

}  // namespace reshard
