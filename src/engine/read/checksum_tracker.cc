#include "engine/read/checksum_tracker.h"

#include <algorithm>

#include "kernels/crc.h"

namespace reshard {
namespace {

/// The most ranges kept for one source. A sparse view would otherwise cost memory for each row.
constexpr size_t kMostRanges = 8192;
/// A rest of up to this size is always read, to finish a check.
constexpr int64_t kCheapBytes = 1 << 20;

}  // namespace

ChecksumTracker::Ranges ChecksumTracker::unclaimed(const Record& entry, int64_t begin,
                                                   int64_t end) {
  Ranges gaps;
  auto range = entry.claimed.upper_bound(begin);
  if (range != entry.claimed.begin()) begin = std::max(begin, std::prev(range)->second);
  for (; range != entry.claimed.end() && range->first < end; ++range) {
    gaps.emplace_back(begin, range->first - begin);
    begin = range->second;
  }
  if (begin < end) gaps.emplace_back(begin, end - begin);
  return gaps;
}

/// Marks a range as read, and returns the parts of it that the caller is the first to read.
ChecksumTracker::Ranges ChecksumTracker::claim(Record& entry, int64_t begin, int64_t end) {
  Ranges gaps = unclaimed(entry, begin, end);
  std::map<int64_t, int64_t>& claimed = entry.claimed;
  auto first = claimed.upper_bound(begin);
  if (first != claimed.begin() && std::prev(first)->second >= begin) --first;
  const auto last = claimed.upper_bound(end);
  if (first != last) {
    begin = std::min(begin, first->first);
    end = std::max(end, std::prev(last)->second);
  } else if (claimed.size() >= kMostRanges) {
    return {};
  }
  claimed.emplace_hint(claimed.erase(first, last), begin, end);
  return gaps;
}

std::optional<uint32_t> ChecksumTracker::record(const Source& source, Source::Reader& reader,
                                                int64_t offset, std::string_view bytes) {
  if (const std::optional<Source::ItemCheck> check = reader.last_check()) {
    if (check->mismatch != nullptr) report(*check->mismatch);
    (check->has_crc ? bytes_of_checked_items_ : bytes_without_sum_) += std::ssize(bytes);
    return std::nullopt;
  }
  if (!source.has_crc()) {
    if (source.file_position().file != nullptr) bytes_without_sum_ += std::ssize(bytes);
    return std::nullopt;
  }
  std::unique_lock lock(mutex_);
  Record& entry = records_[&source];
  if (!entry.keep_alive) entry.keep_alive = source.shared_from_this();
  entry.read_bytes += std::ssize(bytes);
  const Ranges fresh = claim(entry, offset, offset + std::ssize(bytes));
  lock.unlock();
  if (fresh.empty()) return std::nullopt;

  uint32_t crc = 0;
  std::optional<uint32_t> own_crc;
  int64_t summed_bytes = 0;
  for (const auto& [begin, size] : fresh) {
    const uint32_t of_piece = crc_of(bytes.substr(begin - offset, size));
    if (size == std::ssize(bytes)) own_crc = of_piece;
    crc ^= crc_share(of_piece, source.size_bytes() - begin - size);
    summed_bytes += size;
  }

  lock.lock();
  crc = entry.crc ^= crc;
  summed_bytes = entry.summed_bytes += summed_bytes;
  lock.unlock();
  if (summed_bytes == source.size_bytes()) check(source, reader, crc);
  return own_crc;
}

void ChecksumTracker::check(const Source& source, Source::Reader& reader, uint32_t crc) const {
  const uint32_t stored = reader.stored_crc();
  if (stored == crc) return;
  report(damaged("{}: CRC mismatch: the file records {:08x}, but its data give {:08x}",
                 source.name(), stored, crc)
             .with_cause(Cause::kChecksum));
}

void ChecksumTracker::report(const Error& mismatch) const {
  if (!on_mismatch_) throw Error(mismatch);
  on_mismatch_(mismatch);
}

std::vector<const Source*> ChecksumTracker::unfinished() const {
  const std::scoped_lock lock(mutex_);
  std::vector<const Source*> sources;
  for (const auto& [source, entry] : records_) {
    if (entry.summed_bytes < source->size_bytes()) sources.push_back(source);
  }
  return sources;
}

std::vector<const Source*> ChecksumTracker::worth_finishing() const {
  std::vector<const Source*> sources = unfinished();
  const std::scoped_lock lock(mutex_);
  std::erase_if(sources, [&](const Source* source) {
    const Record& entry = records_.at(source);
    return source->size_bytes() - entry.summed_bytes > std::max(entry.read_bytes, kCheapBytes);
  });
  return sources;
}

ChecksumTracker::Ranges ChecksumTracker::gaps_in(const Source& source) const {
  const std::scoped_lock lock(mutex_);
  return unclaimed(records_.at(&source), 0, source.size_bytes());
}

void ChecksumTracker::share_among(const ProcessGroup& processes) {
  if (processes.is_alone()) return;
  struct Shared {
    const Source* source = nullptr;
    /// Each rank that has read a part of the source, with its record.
    std::vector<std::pair<int, Record>> readers;
  };
  std::unordered_map<std::string, Shared> shared;
  Packet own;
  for (const Source* source : unfinished()) {
    const auto [file, offset] = source->file_position();
    if (file == nullptr) continue;
    // Unlike the source's address, this key is the same in every process.
    const std::string key = formatted("{} {} {}", offset, source->size_bytes(), file->name());
    if (!shared.emplace(key, Shared{source}).second) continue;
    const Record& entry = records_.at(source);
    own.put_text(key).put_number(entry.crc).put_number(entry.read_bytes);
    own.put_number(std::ssize(entry.claimed));
    for (const auto& [begin, end] : entry.claimed) own.put_number(begin).put_number(end);
  }

  std::vector<Packet> packets = processes.exchange("checksums", own);
  for (int rank = 0; rank < std::ssize(packets); ++rank) {
    for (Packet& packet = packets[rank]; packet.has_more();) {
      const auto found = shared.find(packet.take_text());
      Record entry{.crc = static_cast<uint32_t>(packet.take_number())};
      entry.read_bytes = packet.take_number();
      for (int64_t left = packet.take_number(); left > 0; --left) {
        const int64_t begin = packet.take_number();
        entry.claimed.emplace(begin, packet.take_number());
      }
      if (found != shared.end()) found->second.readers.emplace_back(rank, std::move(entry));
    }
  }

  for (const auto& [key, one] : shared) {
    const int checker = one.readers[crc_of(key) % one.readers.size()].first;
    if (checker != processes.rank()) {
      records_.erase(one.source);
      continue;
    }
    for (const auto& [rank, entry] : one.readers) {
      if (rank != checker) merge(*one.source, entry);
    }
  }
}

void ChecksumTracker::merge(const Source& source, const Record& other) {
  Record& entry = records_.at(&source);
  entry.read_bytes += other.read_bytes;
  if (entry.claimed.size() + other.claimed.size() >= kMostRanges) return;
  for (const auto& [begin, end] : other.claimed) {
    if (unclaimed(entry, begin, end) != Ranges{{begin, end - begin}}) return;
  }
  for (const auto& [begin, end] : other.claimed) {
    claim(entry, begin, end);
    entry.summed_bytes += end - begin;
  }
  entry.crc ^= other.crc;
  if (entry.summed_bytes == source.size_bytes()) check(source, *source.open(), entry.crc);
}

int64_t ChecksumTracker::checked_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t total = bytes_of_checked_items_;
  for (const auto& [source, entry] : records_) {
    if (entry.summed_bytes == source->size_bytes()) total += entry.summed_bytes;
  }
  return total;
}

int64_t ChecksumTracker::unchecked_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t total = bytes_without_sum_;
  for (const auto& [source, entry] : records_) {
    if (entry.summed_bytes < source->size_bytes()) total += entry.read_bytes;
  }
  return total;
}

}  // namespace reshard
