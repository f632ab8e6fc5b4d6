#include "engine/pool_checksums.h"

#include <algorithm>

#include "engine/crc.h"

namespace reshard {
namespace {

using Progress = ChecksumLedger::Progress;

struct SharedRecord {
  const Source* source = nullptr;
  /// Of each rank that has read some of it.
  std::vector<std::pair<int, Progress>> readers;
};

/// The same in every process.
std::string key_of(const Source& source) {
  const auto [file, offset] = source.locus();
  return formatted("{} {} {}", offset, source.size_bytes(), file->name());
}

void put(const Progress& progress, Message& message) {
  message.put_number(progress.crc).put_number(progress.read_bytes);
  message.put_number(std::ssize(progress.summed));
  for (const auto& [offset, size] : progress.summed) message.put_number(offset).put_number(size);
}

Progress take_progress(Message& message) {
  Progress progress{.crc = static_cast<uint32_t>(message.take_number()),
                    .read_bytes = message.take_number()};
  for (int64_t left = message.take_number(); left > 0; --left) {
    const int64_t offset = message.take_number();
    progress.summed.emplace_back(offset, message.take_number());
  }
  return progress;
}

}  // namespace

void pool_checksums(ChecksumLedger& ledger, const Team& team) {
  if (team.is_alone()) return;
  std::unordered_map<std::string, SharedRecord> records;
  Message own;
  for (const Source* source : ledger.unfinished()) {
    if (source->locus().file == nullptr) continue;
    const std::string key = key_of(*source);
    if (records.emplace(key, SharedRecord{source}).second)
      put(ledger.progress_of(*source), own.put_text(key));
  }

  std::vector<Message> messages = team.exchange("checksums", own);
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    for (Message& message = messages[rank]; message.has_more();) {
      const auto record = records.find(message.take_text());
      Progress progress = take_progress(message);
      if (record != records.end()) record->second.readers.emplace_back(rank, std::move(progress));
    }
  }

  for (const auto& [key, record] : records) {
    const int keeper = record.readers[crc_of(key) % record.readers.size()].first;
    if (keeper != team.rank()) {
      ledger.forget(*record.source);
      continue;
    }
    for (const auto& [rank, progress] : record.readers) {
      if (rank != keeper) ledger.absorb(*record.source, progress);
    }
  }
}

}  // namespace reshard
