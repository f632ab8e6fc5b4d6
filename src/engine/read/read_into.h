// Reads tensors into the caller's memory, on many threads.
#pragma once

#include "base/worker_pool.h"
#include "engine/read/gather.h"

namespace reshard {

struct ReadRequest {
  Tensor tensor;
  char* target = nullptr;
  /// The target's strides in bytes. No two elements may share a place.
  Dims strides;

  static ReadRequest packed(Tensor tensor, char* target);
};

/// Reads straight into the targets. Replicas are not compared. Throws if a file has changed since
/// it was opened. A record that is needed whole has its CRC checked. With `finishes_records`, the
/// rest of a record that is mostly needed is read for that purpose too.
void read_into(std::span<const ReadRequest> requests, const Context& context,
               bool finishes_records = false);

/// Reads the rest of each source in `tracker.worth_finishing()`, so that its CRC is checked.
void finish_checksums(ChecksumTracker& tracker, WorkerPool& pool,
                      const std::function<Gatherer&(int worker)>& gatherer_of);

}  // namespace reshard
