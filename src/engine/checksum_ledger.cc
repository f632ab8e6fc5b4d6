#include "engine/checksum_ledger.h"

#include <algorithm>

#include "core/error.h"
#include "core/phrases.h"
#include "engine/crc.h"

namespace reshard {
namespace {

/// A sparse view would otherwise cost memory for each of its rows.
constexpr size_t kMostRanges = 8192;
/// So little is always worth reading.
constexpr int64_t kCheapBytes = 1 << 20;

}  // namespace

ChecksumLedger::Ranges ChecksumLedger::unclaimed(const Account& account, int64_t begin,
                                                 int64_t end) {
  Ranges gaps;
  auto range = account.claimed.upper_bound(begin);
  if (range != account.claimed.begin()) begin = std::max(begin, std::prev(range)->second);
  for (; range != account.claimed.end() && range->first < end; ++range) {
    gaps.emplace_back(begin, range->first - begin);
    begin = range->second;
  }
  if (begin < end) gaps.emplace_back(begin, end - begin);
  return gaps;
}

ChecksumLedger::Ranges ChecksumLedger::claim(Account& account, int64_t begin, int64_t end) {
  Ranges gaps = unclaimed(account, begin, end);
  std::map<int64_t, int64_t>& claimed = account.claimed;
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

std::optional<uint32_t> ChecksumLedger::record(const Source& source, Source::Reader& reader,
                                               int64_t offset, std::string_view bytes) {
  std::unique_lock lock(mutex_);
  if (!source.has_crc()) {
    if (source.locus().file != nullptr) bytes_without_sum_ += std::ssize(bytes);
    return std::nullopt;
  }
  Account& account = accounts_[&source];
  if (!account.keep_alive) account.keep_alive = source.shared_from_this();
  account.read_bytes += std::ssize(bytes);
  const Ranges fresh = claim(account, offset, offset + std::ssize(bytes));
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
  crc = account.crc ^= crc;
  summed_bytes = account.summed_bytes += summed_bytes;
  lock.unlock();
  if (summed_bytes == source.size_bytes()) check(source, reader, crc);
  return own_crc;
}

void ChecksumLedger::check(const Source& source, Source::Reader& reader, uint32_t crc) const {
  const uint32_t stored = reader.stored_crc();
  if (stored == crc) return;
  const Error mismatch = damaged("{}: {}: the file records {:08x}, but its data give {:08x}",
                                 source.name(), phrases::kCrcMismatch, stored, crc)
                             .with_hint("the file is corrupt: copy or download it again");
  if (!on_mismatch_) throw Error(mismatch);
  on_mismatch_(mismatch);
}

std::vector<const Source*> ChecksumLedger::unfinished() const {
  const std::scoped_lock lock(mutex_);
  std::vector<const Source*> sources;
  for (const auto& [source, account] : accounts_) {
    if (account.summed_bytes < source->size_bytes()) sources.push_back(source);
  }
  return sources;
}

std::vector<const Source*> ChecksumLedger::worth_finishing() const {
  std::vector<const Source*> sources = unfinished();
  const std::scoped_lock lock(mutex_);
  std::erase_if(sources, [&](const Source* source) {
    const Account& account = accounts_.at(source);
    return source->size_bytes() - account.summed_bytes > std::max(account.read_bytes, kCheapBytes);
  });
  return sources;
}

ChecksumLedger::Ranges ChecksumLedger::gaps_in(const Source& source) const {
  const std::scoped_lock lock(mutex_);
  return unclaimed(accounts_.at(&source), 0, source.size_bytes());
}

ChecksumLedger::Progress ChecksumLedger::progress_of(const Source& source) const {
  const std::scoped_lock lock(mutex_);
  const Account& account = accounts_.at(&source);
  Progress progress{.crc = account.crc, .read_bytes = account.read_bytes};
  for (const auto& [begin, end] : account.claimed) progress.summed.emplace_back(begin, end - begin);
  return progress;
}

void ChecksumLedger::absorb(const Source& source, const Progress& other) {
  const std::scoped_lock lock(mutex_);
  Account& account = accounts_.at(&source);
  account.read_bytes += other.read_bytes;
  const auto is_new = [&](const auto& range) {
    return unclaimed(account, range.first, range.first + range.second) == Ranges{range};
  };
  if (account.claimed.size() + other.summed.size() >= kMostRanges ||
      !std::ranges::all_of(other.summed, is_new))
    return;
  for (const auto& [begin, size] : other.summed) {
    claim(account, begin, begin + size);
    account.summed_bytes += size;
  }
  account.crc ^= other.crc;
  if (account.summed_bytes == source.size_bytes()) check(source, *source.open(), account.crc);
}

void ChecksumLedger::forget(const Source& source) {
  const std::scoped_lock lock(mutex_);
  accounts_.erase(&source);
}

int64_t ChecksumLedger::checked_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t total = 0;
  for (const auto& [source, account] : accounts_) {
    if (account.summed_bytes == source->size_bytes()) total += account.summed_bytes;
  }
  return total;
}

int64_t ChecksumLedger::unchecked_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t total = bytes_without_sum_;
  for (const auto& [source, account] : accounts_) {
    if (account.summed_bytes < source->size_bytes()) total += account.read_bytes;
  }
  return total;
}

}  // namespace reshard
