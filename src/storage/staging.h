// Output is written in a hidden folder inside its target, and renamed into place once it is whole.
// It is renamed file by file. So a user's own files may lie in its folders, and it works on bucket
// mounts, which cannot rename a folder.
//
//   lock                   held by each rank of the job for as long as it lives
//   partial/NAME.partial   a file that is being written
//   whole/NAME             the output, once all of it is written
//   commit                 what is being moved into place; only one job in a folder has it
//   displaced/NAME         the earlier output, until the new one is in place
#pragma once

#include "core/plan.h"
#include "storage/files.h"

namespace reshard {

/// Whether this is a file, such as an index, whose presence makes a checkpoint look complete.
bool is_index_file(const Path& file);

/// Syncs each folder on the way to the outputs. A job that resumes another needs this, since it
/// cannot tell which names the other one made and never synced.
void sync_names(const Location& folder, std::span<const Output> outputs);

/// A job's staging folder. Its destructor removes what was not committed, and folders made for it.
class Staging {
 public:
  /// Creates a staging folder in `folder`. Throws if the file system cannot rename files.
  explicit Staging(Location folder);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// Puts back the earlier output where a job was killed in its commit.
  static void undo_abandoned_commits(const Location& folder);
  /// Removes all that killed jobs have left in `folder`.
  static void remove_abandoned(const Location& folder);

  /// Returns an error if a job is moving its output into `folder`, or was killed while it did.
  static std::optional<Error> unfinished_commit_in(const Location& folder);

  /// Removes what killed jobs left in the folder. Their files that have the name and the size of
  /// one of `reusable` are first moved into this staging folder. Returns the size of those files.
  int64_t clear_abandoned(std::span<const Output> reusable = {}) const;
  /// Leaves the staged files in place if this job fails, so that another job can resume from them.
  void keep_on_failure() { keeps_files_ = true; }

  Location path_for(const Output& output) const;
  /// The name of the staging folder, which the job's other ranks pass to JoinedStaging.
  std::string name() const { return staging_.filename(); }

  /// Gives the finished outputs their own names, and returns the hidden folder that has them.
  Location seal(std::span<const Output> outputs);

  /// Moves the sealed outputs into place in their order. On any failure, all is put back.
  /// `displaced` is called once no other job can commit. It lists the files that may be replaced,
  /// in the order in which they are to go. Anything else in the way is an error.
  void commit(const std::function<std::vector<std::string>()>& displaced, bool sync);

 private:
  bool try_to_start();
  void require_renames() const;
  void make_folders(const Location& folder);
  void wait_for_turn() const;
  void sync_journal() const;
  void move_into_place(std::span<const std::string> displaced);
  void discard() noexcept;

  Location folder_;
  Location staging_;
  std::vector<Location> made_folders_;
  FileHandle lock_;
  /// The outputs' names, in the order in which they are to appear.
  std::vector<std::string> entries_;
  bool keeps_files_ = false;
  bool can_undo_ = false;
};

/// The staging folder of another process, for a rank that writes some of its files.
class JoinedStaging {
 public:
  JoinedStaging(const Location& folder, const std::string& name);

  Location path_for(const Output& output) const;

 private:
  Location staging_;
  FileHandle lock_;
};

}  // namespace reshard
