#include "engine/read/checksum_tracker.h"

#include <algorithm>

#include "base/error.h"
#include "kernels/crc.h"

namespace reshard {
namespace {

/// A sparse view would otherwise cost memory for each of its rows.
constexpr size_t kMostRanges = 8192;
/// So little is always worth reading.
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
  std::unique_lock lock(mutex_);
  if (!source.has_crc()) {
    if (source.file_position().file != nullptr) bytes_without_sum_ += std::ssize(bytes);
    return std::nullopt;
  }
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
  const Error mismatch =
      damaged("{}: CRC mismatch: the file records {:08x}, but its data give {:08x}", source.name(),
              stored, crc)
          .with_cause(Cause::kChecksum);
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

ChecksumTracker::Progress ChecksumTracker::progress_of(const Source& source) const {
  const std::scoped_lock lock(mutex_);
  const Record& entry = records_.at(&source);
  Progress progress{.crc = entry.crc, .read_bytes = entry.read_bytes};
  for (const auto& [begin, end] : entry.claimed) progress.summed.emplace_back(begin, end - begin);
  return progress;
}

void ChecksumTracker::absorb(const Source& source, const Progress& other) {
  const std::scoped_lock lock(mutex_);
  Record& entry = records_.at(&source);
  entry.read_bytes += other.read_bytes;
  const auto is_new = [&](const auto& range) {
    return unclaimed(entry, range.first, range.first + range.second) == Ranges{range};
  };
  if (entry.claimed.size() + other.summed.size() >= kMostRanges ||
      !std::ranges::all_of(other.summed, is_new))
    return;
  for (const auto& [begin, size] : other.summed) {
    claim(entry, begin, begin + size);
    entry.summed_bytes += size;
  }
  entry.crc ^= other.crc;
  if (entry.summed_bytes == source.size_bytes()) check(source, *source.open(), entry.crc);
}

void ChecksumTracker::forget(const Source& source) {
  const std::scoped_lock lock(mutex_);
  records_.erase(&source);
}

int64_t ChecksumTracker::checked_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t total = 0;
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
