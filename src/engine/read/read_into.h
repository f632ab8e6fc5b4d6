// The executor with the caller's memory as its sink.
#pragma once

#include <span>

#include "base/worker_pool.h"
#include "engine/read/gather.h"

namespace reshard {

struct ReadRequest {
  Tensor tensor;
  char* target = nullptr;
  /// In bytes. No two elements may share a place.
  Dims strides;

  static ReadRequest packed(Tensor tensor, char* target);
};

struct ReadSettings {
  int threads = 0;
  /// Whether to read the rest of a record that is mostly needed, for the sake of its CRC. A record
  /// that is needed whole is checked either way.
  bool finish_records = false;
  /// Called now and then on the caller's thread. Throwing from it stops the read.
  std::function<void()> tick = [] {};
};

/// Reads straight into the targets. Replicas are not compared. Throws if a file has changed since
/// it was opened.
void read_into(std::span<const ReadRequest> requests, const ReadSettings& settings = {});

/// Reads what is missing of the records that `tracker` finds worth it.
void finish_checksums(ChecksumTracker& tracker, WorkerPool& pool,
                      const std::function<Gatherer&(int worker)>& gatherer_of);

}  // namespace reshard
