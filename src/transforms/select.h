// Which tensors of a checkpoint are written, under which names and in which type.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jobs/output/job.h"
#include "transforms/cast.h"

namespace reshard {

/// Throws if that leaves nothing, or two tensors with one name.
std::vector<NamedTensor> select_tensors(const Checkpoint& checkpoint, Part part,
                                        const Selection& selection, Job& job);

/// The same for whole parameters, each with its master copy and its optimizer state.
void select_parameters(Checkpoint& checkpoint, const Selection& selection, Job& job,
                       const CastPolicy& policy = {});

}  // namespace reshard
