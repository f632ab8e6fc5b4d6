#include "engine/read/share_checksums.h"

#include <algorithm>

#include "kernels/crc.h"

namespace reshard {
namespace {

using Progress = ChecksumTracker::Progress;

struct SharedRecord {
  const Source* source = nullptr;
  /// Of each rank that has read some of it.
  std::vector<std::pair<int, Progress>> readers;
};

/// The same in every process.
std::string key_of(const Source& source) {
  const auto [file, offset] = source.file_position();
  return formatted("{} {} {}", offset, source.size_bytes(), file->name());
}

void put(const Progress& progress, Packet& message) {
  message.put_number(progress.crc).put_number(progress.read_bytes);
  message.put_number(std::ssize(progress.summed));
  for (const auto& [offset, size] : progress.summed) message.put_number(offset).put_number(size);
}

Progress take_progress(Packet& message) {
  Progress progress{.crc = static_cast<uint32_t>(message.take_number()),
                    .read_bytes = message.take_number()};
  for (int64_t left = message.take_number(); left > 0; --left) {
    const int64_t offset = message.take_number();
    progress.summed.emplace_back(offset, message.take_number());
  }
  return progress;
}

}  // namespace

void share_checksums(ChecksumTracker& tracker, const ProcessGroup& processes) {
  if (processes.is_alone()) return;
  std::unordered_map<std::string, SharedRecord> records;
  Packet own;
  for (const Source* source : tracker.unfinished()) {
    if (source->file_position().file == nullptr) continue;
    const std::string key = key_of(*source);
    if (records.emplace(key, SharedRecord{source}).second)
      put(tracker.progress_of(*source), own.put_text(key));
  }

  std::vector<Packet> messages = processes.exchange("checksums", own);
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    for (Packet& message = messages[rank]; message.has_more();) {
      const auto record = records.find(message.take_text());
      Progress progress = take_progress(message);
      if (record != records.end()) record->second.readers.emplace_back(rank, std::move(progress));
    }
  }

  for (const auto& [key, record] : records) {
    const int keeper = record.readers[crc_of(key) % record.readers.size()].first;
    if (keeper != processes.rank()) {
      tracker.forget(*record.source);
      continue;
    }
    for (const auto& [rank, progress] : record.readers) {
      if (rank != keeper) tracker.absorb(*record.source, progress);
    }
  }
}

}  // namespace reshard
