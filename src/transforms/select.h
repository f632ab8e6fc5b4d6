// Which tensors of a checkpoint are written, under which names and in which type.
#pragma once

#include "transforms/cast.h"

namespace reshard {

/// Filters, renames and casts the tensors of one part. Throws if no tensor is left, or if two would
/// have the same name.
std::vector<NamedTensor> select_tensors(const Checkpoint& checkpoint, Part part,
                                        const Selection& selection, Notes& notes);

/// Filters, renames and casts whole parameters, each with its master copy and optimizer state.
Checkpoint select_parameters(Checkpoint checkpoint, const Selection& selection,
                             const CastPolicy& policy = {});

}  // namespace reshard
