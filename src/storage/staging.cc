#include "storage/staging.h"

#include <random>
#include <ranges>

#include "base/text.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

using Mode = Store::Mode;
using Lock = Store::Lock;

constexpr std::string_view kPrefix = ".reshard-staging-";
constexpr std::string_view kLock = "lock";
constexpr std::string_view kWhole = "whole";
constexpr std::string_view kJournal = "commit";
constexpr std::string_view kDisplaced = "displaced";

Location partial_path(const Location& staging, const Output& output) {
  return staging / "partial" / (output.name + ".partial");
}

std::vector<Location> stagings_in(const Location& folder) {
  std::vector<Location> stagings;
  if (!is_folder(folder)) return stagings;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with(kPrefix) && !is_link(folder / name)) stagings.push_back(folder / name);
  }
  return stagings;
}

/// Moves the file `name` from one tree into another, whose folders are made as needed.
void move_between(const Location& from, const Location& to, const Path& name) {
  if (!is_folder((to / name).parent_path())) make_folder((to / name).parent_path());
  move_file(from / name, to / name);
}

/// Syncs `root`, and the folders in it that hold or held one of the files.
void sync_parents(const Location& root, std::span<const std::string> files) {
  std::set<Location> folders{root};
  for (const Path file : files) {
    for (Path inner = file.parent_path(); !inner.empty(); inner = inner.parent_path())
      folders.insert(root / inner);
  }
  for (const Location& folder : folders) {
    if (is_folder(folder)) sync_folder(folder);
  }
}

/// The lines of a staging folder's journal. A last line that was cut short is dropped, since
/// nothing had been moved by then.
std::vector<std::string> journal_of(const Location& staging) {
  constexpr int64_t kLargestJournal = int64_t{256} << 20;
  std::vector<std::string> lines = split(read_file(staging / kJournal, kLargestJournal), '\0');
  lines.pop_back();
  return lines;
}

/// A file's version and name. Renaming keeps the version, which tells our file from a later one.
std::string journal_line(const Location& folder, const std::string& name) {
  return formatted("{}/{}", status_of(folder / name).version, name) + '\0';
}

void undo_commit(const Location& staging, std::span<const std::string> entries) {
  const Location folder = staging.parent_path();
  const auto remove_new_folders = [&] {
    for (const std::string& name : entries) remove_empty_parents(folder, name);
  };
  for (const std::string& name : std::views::reverse(entries)) {
    if (!is_present(staging / kWhole / name)) move_between(folder, staging / kWhole, name);
  }
  std::vector<std::string> names = files_below(staging / kDisplaced);
  // What makes the rest look whole goes back last.
  std::ranges::stable_partition(names, std::not_fn(is_index_file));
  for (const std::string& name : names) {
    if (is_present(folder / name)) remove_new_folders();  // One may stand where a link was.
    if (is_present(folder / name)) throw already_exists("{}: it is in the way", folder / name);
    move_between(staging / kDisplaced, folder, name);
  }
  remove_new_folders();
  remove_tree(staging / kJournal);
}

void settle_abandoned_commit(const Location& staging) {
  if (!is_present(staging / kJournal)) return;
  const Location folder = staging.parent_path();
  std::vector<std::string> moved;
  for (const std::string& line : journal_of(staging)) {
    const std::string name = line.substr(line.find('/') + 1);
    path_inside(folder, name, staging.string());
    if (is_present(staging / kWhole / name)) {
      remove_empty_parents(folder, name);
    } else if (journal_line(folder, name) == line + '\0') {
      moved.push_back(name);
    }
  }
  const bool had_finished = files_below(staging / kWhole).empty();
  had_finished ? remove_tree(staging / kJournal) : undo_commit(staging, moved);
}

/// Whether some files of a commit have been moved, and others have not.
bool is_halfway(const Location& staging) {
  if (!is_present(staging / kJournal)) return false;
  const size_t waiting = files_below(staging / kWhole).size();
  return waiting > 0 &&
         (waiting < journal_of(staging).size() || !files_below(staging / kDisplaced).empty());
}

/// Calls `act` for each staging folder whose job is dead, once its commit is settled.
void for_each_abandoned(const Location& folder, const std::function<void(const Location&)>& act) {
  for (const Location& staging : stagings_in(folder)) {
    try {
      const FileHandle lock = open_handle(staging / kLock, Mode::kLock);
      if (lock->try_lock(/*is_shared=*/false) != Lock::kTaken) continue;
      settle_abandoned_commit(staging);
      act(staging);
    } catch (const Error&) {
      continue;  // Another user's, or just cleared by another job.
    }
  }
}

/// Whether a dead job's file can be resumed. Writing through a link would change some other file.
bool can_reuse(const Location& file, const Output& output) {
  constexpr uint32_t kOwnerWrite = 0200;
  const FileStatus status = status_of(file, /*follows_links=*/false);
  return status.kind == FileStatus::Kind::kFile && status.hard_links == 1 &&
         status.size_bytes == output.size_bytes && (status.permissions & kOwnerWrite) != 0;
}

}  // namespace

bool is_index_file(const Path& file) {
  const std::string name = file.filename();
  return name == ".metadata" || name == "metadata.json" || name.ends_with(".index.json") ||
         name.starts_with("latest") ||
         (name.starts_with("pytorch_model") && !contains(name, "-of-"));
}

void sync_names(const Location& folder, std::span<const Output> outputs) {
  sync_parents(folder, mapped(outputs, &Output::name));
  for (Location inner = canonical(folder); inner.path().has_relative_path();) {
    inner = inner.parent_path();
    sync_folder(inner);
  }
}

Staging::Staging(Location folder) : folder_(std::move(folder)) {
  try {
    make_folders(folder_);
    for (int attempt = 0; !try_to_start(); ++attempt) {
      if (attempt == 8) throw already_exists("{}: other jobs keep clearing it", folder_);
    }
    require_renames();
  } catch (...) {
    discard();
    throw;
  }
}

/// Returns false if another job took the new folder for abandoned before it was locked.
bool Staging::try_to_start() {
  staging_ = folder_ / formatted("{}{}", kPrefix, random_name());
  make_folder(staging_);
  try {
    lock_ = open_handle(staging_ / kLock, Mode::kLock);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kNotFound) return false;
    throw;
  }
  return lock_->try_lock(/*is_shared=*/true) != Lock::kBusy && is_present(staging_ / kLock);
}

/// Tries a rename now, since a failure would otherwise show only after hours of writing.
void Staging::require_renames() const {
  open_handle(staging_ / "probe", Mode::kCreate)->close();
  try {
    move_file(staging_ / "probe", staging_ / "renamed");
  } catch (const Error& error) {
    throw unsupported("{}: files cannot be renamed here, so the output could not appear whole:",
                      folder_)
        .with_details({error.message()})
        .with_hint("write to another file system, and copy the output from there");
  }
}

Staging::~Staging() { discard(); }

void Staging::undo_abandoned_commits(const Location& folder) {
  for_each_abandoned(folder, [](const Location& /*staging*/) {});
}

void Staging::remove_abandoned(const Location& folder) { for_each_abandoned(folder, remove_tree); }

std::optional<Error> Staging::unfinished_commit_in(const Location& folder) {
  for (const Location& staging : stagings_in(folder)) {
    try {
      if (!is_halfway(staging)) continue;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kNotFound) continue;  // The job has just finished.
      throw;
    }
    return damaged(
               "{}: a job has not finished moving its output into place, so files may be missing",
               staging)
        .with_hint("run that job again");
  }
  return std::nullopt;
}

int64_t Staging::clear_abandoned(std::span<const Output> reusable) const {
  int64_t taken_bytes = 0;
  for_each_abandoned(folder_, [&](const Location& dead) {
    if (dead == staging_) return;
    for (const Output& output : reusable) {
      for (const Location& file : {partial_path(dead, output), dead / kWhole / output.name}) {
        if (is_present(path_for(output)) || !can_reuse(file, output)) continue;
        make_folder(path_for(output).parent_path());
        move_file(file, path_for(output));
        taken_bytes += output.size_bytes;
      }
    }
    remove_tree(dead);
  });
  return taken_bytes;
}

Location Staging::path_for(const Output& output) const { return partial_path(staging_, output); }

Location Staging::seal(std::span<const Output> outputs) {
  for (const Output& output : outputs) {
    make_folder((staging_ / kWhole / output.name).parent_path());
    move_file(path_for(output), staging_ / kWhole / output.name);
    entries_.push_back(output.name);
  }
  // Of several DCPs, none may look whole before all have their data.
  std::ranges::stable_partition(entries_, std::not_fn(is_index_file));
  return staging_ / kWhole;
}

/// Waits until no other job is committing. Each job writes its journal and then looks for
/// another's, and backs off if it finds one. That needs no locks.
void Staging::wait_for_turn() const {
  constexpr auto kLongestWait = std::chrono::seconds(30);
  std::string journal;
  for (const std::string& name : entries_) journal += journal_line(staging_ / kWhole, name);
  const auto is_committing = [&](const Location& other) {
    return other != staging_ && is_present(other / kJournal);
  };
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  for (std::random_device random;;) {
    const FileHandle file = open_handle(staging_ / kJournal, Mode::kCreate);
    file->write(0, journal);
    file->close();
    const std::vector<Location> stagings = stagings_in(folder_);
    const auto other_job = std::ranges::find_if(stagings, is_committing);
    if (other_job == stagings.end()) return;
    remove_tree(staging_ / kJournal);
    if (std::chrono::steady_clock::now() > deadline) {
      throw already_exists("{}: another job is moving its output into place", other_job->string())
          .with_hint("if that job is dead, take what you need from this folder, and remove it");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1 + (random() % 100)));
    undo_abandoned_commits(folder_);
  }
}

void Staging::commit(const std::function<std::vector<std::string>()>& displaced, bool sync) {
  can_undo_ = true;
  wait_for_turn();
  std::vector<std::string> changed = displaced();
  if (sync) sync_journal();
  move_into_place(changed);
  if (sync) {
    changed.insert(changed.end(), entries_.begin(), entries_.end());
    sync_parents(folder_, changed);
    for (const Location& made : made_folders_) sync_folder(made / "..");
    // A journal that came back after a power cut could have the next job undo this commit.
    sync_parents(staging_ / kWhole, entries_);
  }
  can_undo_ = keeps_files_ = false;
  made_folders_.clear();
}

/// A rename may reach the disk at any time. So all that the next job needs to undo it goes first.
void Staging::sync_journal() const {
  open_handle(staging_ / kJournal, Mode::kUpdate)->sync();
  sync_parents(staging_ / kWhole, entries_);
  sync_folder(staging_);
}

void Staging::move_into_place(std::span<const std::string> displaced) {
  // One file is replaced in one step. With more, the old ones go first, so that old and new are
  // never seen together.
  const bool replaces_at_once = entries_.size() == 1 && is_file(folder_ / entries_[0]) &&
                                is_file(staging_ / kWhole / entries_[0]) &&
                                std::ranges::count(displaced, entries_[0]) > 0;
  for (const std::string& name : displaced) {
    if ((replaces_at_once && name == entries_[0]) || !is_present(folder_ / name)) continue;
    move_between(folder_, staging_ / kDisplaced, name);
  }
  // No folder is removed before all new ones are made, so that undoing needs no room on a full
  // disk.
  std::set<Path> new_folders;
  for (const Path name : entries_) {
    if (new_folders.insert(name.parent_path()).second && !is_folder(folder_ / name.parent_path()))
      make_folder(folder_ / name.parent_path());
  }
  for (const Path name : displaced) {
    if (!new_folders.contains(name.parent_path())) remove_empty_parents(folder_, name);
  }
  for (const std::string& name : entries_) {
    if (!replaces_at_once && is_present(folder_ / name)) {
      throw already_exists("{}: it appeared while the output was being written", folder_ / name);
    }
    move_between(staging_ / kWhole, folder_, name);
  }
  can_undo_ = !replaces_at_once;
}

void Staging::make_folders(const Location& folder) {
  if (folder.empty() || is_folder(folder)) return;
  make_folders(folder.parent_path());
  if (is_folder(folder)) return;  // A name that ends in a slash.
  make_folder(folder);
  made_folders_.push_back(folder);
}

void Staging::discard() noexcept {
  try {
    if (can_undo_) undo_commit(staging_, entries_);
    if (keeps_files_) return;
    if (!staging_.empty()) remove_tree(staging_ / kJournal);
  } catch (...) {
    return;  // The earlier output may still be in here, for the next job to put back.
  }
  lock_.reset();  // NFS cannot remove a folder while a file in it is open.
  // A job that looks for dead jobs may make the lock file anew while the folder is being emptied.
  for (int attempt = 0; attempt < 8; ++attempt) {
    try {
      if (is_present(staging_)) remove_tree(staging_);
      for (const Location& made : std::views::reverse(made_folders_))
        made.store().remove_if_empty(made.path());
      return;
    } catch (...) {
      continue;
    }
  }
}

JoinedStaging::JoinedStaging(const Location& folder, const std::string& name)
    : staging_(folder / name) {
  // A network file system may take a moment to show what another machine has made.
  constexpr auto kLongestWait = std::chrono::seconds(5);
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (!is_present(staging_ / kLock)) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw not_found("{}: rank 0 has made it, but this rank cannot see it", staging_)
          .with_hint("the output must be one folder, on a file system that all ranks share");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  lock_ = open_handle(staging_ / kLock, Mode::kLock);
  lock_->try_lock(/*is_shared=*/true);
}

Location JoinedStaging::path_for(const Output& output) const {
  return partial_path(staging_, output);
}

}  // namespace reshard
