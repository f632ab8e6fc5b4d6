// What all steps of one job share. Nothing in the library is process-wide, so two jobs in one
// process have nothing in common.
#pragma once

#include <thread>

#include "base/error.h"
#include "base/location.h"
#include "base/open_files.h"
#include "reshard/options.h"

namespace reshard {

/// What the command or the Python package adds to the settings of a job.
struct Frontend {
  Speller speller = spell_as_field;
  /// Throws if the user has interrupted the job. It is called only on the job's own thread.
  std::function<void()> check_signals;
};

/// It lives as long as any Location that it has made. storage/local_store.h makes one.
class Context : public std::enable_shared_from_this<Context> {
 public:
  Context(JobSettings settings, Frontend frontend, std::shared_ptr<Store> local_files);

  const JobSettings& settings() const { return settings_; }
  Speller speller() const { return frontend_.speller; }
  /// The memory that all threads together may use for blocks of tensors.
  int64_t buffer_budget() const { return buffer_budget_; }
  OpenFiles& open_files() { return open_files_; }

  /// The place that a user's path stands for. Throws for a URL whose scheme has no store.
  Location locate(const Path& path);

  void throw_if_cancelled() const;
  /// Also throws if the job is cancelled. It must be called on the job's own thread.
  void report_progress(int64_t done_bytes, int64_t total_bytes) const;

  /// Lets a later step find what an earlier one has parsed, for as long as that is still in use.
  void remember(const std::string& key, const std::shared_ptr<const void>& parsed);
  std::shared_ptr<const void> recall(const std::string& key);

 private:
  JobSettings settings_;
  Frontend frontend_;
  std::thread::id thread_ = std::this_thread::get_id();
  int64_t buffer_budget_ = int64_t{16} << 20;
  /// By their schemes, which for local files is empty.
  std::map<std::string, Location::Mount> mounts_;
  OpenFiles open_files_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const void>> parsed_;
};

}  // namespace reshard
