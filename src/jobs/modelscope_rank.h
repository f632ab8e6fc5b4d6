// ModelScope's convert_megatron_checkpoint, as one of its ranks runs it.
#pragma once

#include <map>

#include "jobs/job.h"

namespace reshard {

struct LiveRank {
  int64_t rank = 0;
  int64_t world_size = 1;
  /// Of this rank's model. Its buffers need not be in the files.
  std::map<std::string, Dims> parameters;
  std::map<std::string, Dims> buffers;
};

/// Writes this rank's file into `out`, and nothing that another rank writes.
JobReport write_modelscope_rank(const fs::path& checkpoint, const fs::path& out,
                                const LiveRank& live, JobSettings settings);

}  // namespace reshard
