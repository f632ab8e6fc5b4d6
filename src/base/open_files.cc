#include "base/open_files.h"

namespace reshard {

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
