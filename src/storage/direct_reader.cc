#include "storage/direct_reader.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/box.h"

namespace reshard {
namespace {

size_t read_through(Bytes buffer, int descriptor, int64_t offset, Bytes into) {
  const int64_t page = page_bytes();
  size_t done = 0;
  for (Bytes rest = into; !rest.empty(); rest = into.subspan(done)) {
    const int64_t at = offset + static_cast<int64_t>(done);
    const int64_t lead = at % page;
    const int64_t wanted = std::min(round_up(lead + std::ssize(rest), page), std::ssize(buffer));
    const int64_t count =
        std::min(::pread(descriptor, buffer.data(), wanted, at - lead) - lead, std::ssize(rest));
    if (count <= 0) break;
    std::ranges::copy(buffer.subspan(lead, count), rest.begin());
    done += count;
  }
  return done;
}

}  // namespace

bool is_cold(int descriptor, int64_t size_bytes) {
  // The C library has no wrapper for cachestat(2). Its number is the same on all processors.
  constexpr long kCachestat = 451;
  const std::array<int64_t, 2> range{0, size_bytes};
  std::array<int64_t, 5> counts{};
  if (::syscall(kCachestat, descriptor, range.data(), counts.data(), 0) != 0) return false;
  const int64_t cached_pages = counts[0];
  return cached_pages * page_bytes() < size_bytes - (size_bytes / 8);
}

size_t DirectReader::read(int descriptor, int64_t offset, Bytes into) {
  available_.acquire();
  const auto release = [](auto* semaphore) { semaphore->release(); };
  const std::unique_ptr<decltype(available_), decltype(release)> permit(&available_);
  Buffer buffer;
  if (const std::scoped_lock lock(mutex_); !spare_.empty()) {
    buffer = std::move(spare_.back());
    spare_.pop_back();
  }
  const size_t done =
      read_through(buffer.take(kHugePageBytes + page_bytes()), descriptor, offset, into);
  const std::scoped_lock lock(mutex_);
  spare_.push_back(std::move(buffer));
  return done;
}

}  // namespace reshard
