#pragma once

#include "core/plan.h"
#include "formats/deepspeed/write/flats.h"

namespace reshard::deepspeed {

/// The optimizer file of one data-parallel rank.
Layout lay_out_optimizer_file(const Checkpoint& rank, std::span<const Flat> flats,
                              const ResumingJob& job, int64_t data_rank);

}  // namespace reshard::deepspeed
