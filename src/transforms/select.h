// Which tensors of a checkpoint are written, under which names and in which type.
#pragma once

#include "transforms/cast.h"

namespace reshard {

/// The tensors of one part. Throws if that leaves nothing, or two tensors with one name.
std::vector<NamedTensor> select_tensors(const Checkpoint& checkpoint, Part part,
                                        const Selection& selection, Notes& notes);

/// The same for whole parameters, each with its master copy and its optimizer state.
Checkpoint select_parameters(Checkpoint checkpoint, const Selection& selection,
                             const CastPolicy& policy = {});

}  // namespace reshard
