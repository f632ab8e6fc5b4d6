// ModelScope's convert_megatron_checkpoint, as one of its ranks runs it.
#pragma once

#include "jobs/output/job.h"

namespace reshard {

/// The partition_dim and partition_stride with which Megatron marks a parameter that it cuts.
struct LiveCut {
  int64_t axis = 0;
  /// The number of equal sections, such as 3 for [Q; K; V], of which each rank has a part.
  int64_t stride = 1;
};

/// The model that the calling rank has built, which its file must fit.
struct LiveRank {
  int64_t rank = 0;
  int64_t world_size = 1;
  /// The shapes in this rank's model. Its buffers need not be in the files.
  std::map<std::string, Dims> parameters;
  std::map<std::string, Dims> buffers;
  std::map<std::string, LiveCut> cuts;
};

/// Writes this rank's file into `out`, and nothing that another rank writes.
JobReport write_modelscope_rank(const Location& checkpoint, const Location& out,
                                const LiveRank& live);

}  // namespace reshard
