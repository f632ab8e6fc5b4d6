// The files that hold weights.
#pragma once

#include "core/plan.h"
#include "formats/deepspeed/write/flats.h"

namespace reshard::deepspeed {

/// `data_rank` matters only in stage 3.
Layout lay_out_model_file(const Checkpoint& rank, std::span<const Flat> flats,
                          const ResumingJob& job, int64_t data_rank);

/// A pipeline's layers and an MoE's experts, under their bare file names.
std::vector<Output> layer_and_expert_files(std::span<const Checkpoint> ranks,
                                           const ResumingJob& job);

}  // namespace reshard::deepspeed
