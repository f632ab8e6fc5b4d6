// What all steps of one job share. Nothing in the library is process-wide, so two jobs in one
// process have nothing in common.
#pragma once

#include <atomic>
#include <thread>

#include "base/error.h"
#include "base/location.h"
#include "base/open_files.h"
#include "reshard/options.h"

namespace reshard {

/// How a job with a remote store divides its memory.
struct RemoteBudget {
  /// The input that is fetched at a time. One such stretch is in use while the next one arrives.
  int64_t stretch_bytes = 0;
  /// The parts of uploads that are being filled or sent.
  int64_t upload_bytes = 0;
  int requests_in_flight = 0;
};

/// Checks a URL, and returns a store for its scheme, or null if it knows none. The store that is
/// passed in is the one that an earlier call returned for that scheme, or null.
using StoreOpener = std::function<std::shared_ptr<Store>(
    const std::string& url, std::shared_ptr<Store> known, const RemoteBudget& budget)>;

/// The scheme of a URL, or "" for a path. One slash is enough, as Python's pathlib drops the other.
std::string scheme_of(std::string_view path);

/// What the command or the Python package adds to the settings of a job.
struct Frontend {
  Speller speller = spell_as_field;
  /// Throws if the user has interrupted the job. It is called only on the job's own thread.
  std::function<void()> check_signals;
  StoreOpener open_store;
};

/// A job's settings, stores and open files. Every Location that it makes keeps it alive.
/// `make_context` in storage/local_store.h creates one.
class Context : public std::enable_shared_from_this<Context> {
 public:
  Context(JobSettings settings, Frontend frontend, std::shared_ptr<Store> local_files);

  const JobSettings& settings() const { return settings_; }
  Speller speller() const { return frontend_.speller; }
  const RemoteBudget& remote_budget() const { return remote_budget_; }
  /// A random name that no other job has.
  const std::string& id() const { return id_; }
  OpenFiles& open_files() { return open_files_; }

  /// Finds the store for a user's path. Throws for a URL whose scheme has no store.
  Location locate(const Path& path);
  /// A location with the same name as `path`, whose files come from `store` instead.
  Location remount(const Location& path, std::shared_ptr<Store> store);
  /// Whether any location so far lies in a remote store.
  bool has_remote_store() const { return has_remote_store_; }
  void refresh_stores();

  /// A durable job sets this before it writes. Its input then does not enter the page cache.
  void set_reads_direct(bool is_direct) { reads_direct_ = is_direct; }
  bool reads_direct() const { return reads_direct_; }

  void throw_if_cancelled() const;
  /// Reports progress, and throws if the job is cancelled. Call it only on the job's own thread.
  void report_progress(int64_t done_bytes, int64_t total_bytes) const;

  /// A weak cache, in which a later step finds what an earlier one parsed, while that is in use.
  void remember(const std::string& key, const std::shared_ptr<const void>& parsed);
  std::shared_ptr<const void> recall(const std::string& key);

 private:
  JobSettings settings_;
  Frontend frontend_;
  std::thread::id thread_ = std::this_thread::get_id();
  RemoteBudget remote_budget_;
  std::string id_;
  std::atomic<bool> has_remote_store_ = false;
  std::atomic<bool> reads_direct_ = false;
  /// The stores by their URL schemes. Local files have the empty scheme.
  std::map<std::string, Location::Mount> mounts_;
  OpenFiles open_files_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const void>> parsed_;
};

}  // namespace reshard
