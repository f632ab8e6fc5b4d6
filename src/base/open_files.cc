#include "base/open_files.h"

#include <sys/resource.h>

namespace reshard {

int64_t open_file_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return 256;
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, 1 << 20));
}

OpenFiles::Handle OpenFiles::find(const void* owner) {
  const std::scoped_lock lock(mutex_);
  const auto found = places_.find(owner);
  if (found == places_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found->second);
  return found->second->second;
}

void OpenFiles::add(const void* owner, Handle file) {
  const bool is_scarce = !file->may_stay_open();
  const std::scoped_lock lock(mutex_);
  if (places_.contains(owner)) return;
  places_[owner] = recent_.emplace(recent_.begin(), owner, std::move(file));
  if (is_scarce || std::ssize(recent_) > capacity_) {
    places_.erase(recent_.back().first);
    recent_.pop_back();
  }
}

void OpenFiles::forget(const void* owner) {
  const std::scoped_lock lock(mutex_);
  if (const auto place = places_.extract(owner)) recent_.erase(place.mapped());
}

void OpenFiles::close_all() {
  const std::scoped_lock lock(mutex_);
  places_.clear();
  recent_.clear();
}

}  // namespace reshard
