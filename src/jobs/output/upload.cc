#include "jobs/output/upload.h"

#include <ranges>

#include "base/worker_pool.h"
#include "storage/staging.h"
#include "storage/unfinished_mark.h"

namespace reshard {

Upload::~Upload() {
  if (is_kept_) return;
  try {
    require_mark(mark_);
    std::ranges::for_each(std::views::reverse(files_), remove_tree);
    remove_tree(mark_);
  } catch (...) {
    return;  // The mark stays, and tells readers that the files are no checkpoint.
  }
}

void Upload::add(const Location& file) {
  require_mark(mark_);
  const std::scoped_lock lock(mutex_);
  files_.push_back(file);
}

void Upload::withdraw(std::span<const Location> files) const {
  try {
    require_mark(mark_);
    for (const Location& file : std::views::reverse(files)) {
      if (std::ranges::count(files_, file) > 0) remove_tree(file);
    }
  } catch (const Error&) {
    return;  // The mark stays.
  }
}

void Upload::commit() {
  require_mark(mark_);
  remove_tree(mark_);
  is_kept_ = true;
}

void remove_files(std::vector<Location> files) {
  if (files.empty()) return;
  WorkerPool pool(files[0].context());
  const auto data = std::ranges::stable_partition(files, is_index_file, &Location::path);
  std::for_each(files.begin(), data.begin(), remove_tree);
  pool.run({std::ssize(data), [&](int64_t i, int /*worker*/) { remove_tree(data[i]); }});
}

}  // namespace reshard
