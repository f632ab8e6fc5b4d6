#pragma once

#include "formats/format.h"

namespace reshard {

/// Keeps the form of a ModelScope source; any other gets bare state dicts in model/.
WritePlan write_modelscope(const Checkpoint& checkpoint, const WriteOptions& options);

/// One rank's state dict. Throws unless `ranks` divides the model.
std::vector<NamedTensor> modelscope_rank_weights(const Checkpoint& checkpoint, int64_t rank,
                                                 int64_t ranks);

}  // namespace reshard
