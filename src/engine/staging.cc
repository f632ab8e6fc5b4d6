#include "engine/staging.h"

#include <algorithm>
#include <random>
#include <ranges>
#include <set>

namespace reshard {
namespace {

constexpr std::string_view kPrefix = ".reshard-staging-";
/// Held by the job for as long as it lives.
constexpr std::string_view kLockName = "lock";
/// Holds the earlier output during a commit.
constexpr std::string_view kDisplacedName = "displaced";

bool is_abandoned(const fs::path& staging) {
  // A job killed in its commit leaves the earlier output here, and that is never ours to remove.
  if (!is_file(staging / kLockName) || is_present(staging / kDisplacedName)) return false;
  return Descriptor(staging / kLockName, Descriptor::Mode::kWrite).try_lock();
}

}  // namespace

Staging::Staging(fs::path folder) : folder_(std::move(folder)) {
  std::random_device random;
  staging_ = folder_ / formatted("{}{:08x}{:08x}", kPrefix, random(), random());
  try {
    make_folders(folder_);
    make_folder(staging_);
    // The lock gets its name only once it is held, or another job could take us for dead.
    lock_.emplace(staging_ / "unlocked", Descriptor::Mode::kCreate);
    if (lock_->try_lock()) move_file(lock_->path(), staging_ / kLockName);
  } catch (...) {
    discard();
    throw;
  }
}

Staging::~Staging() { discard(); }

void Staging::clear_abandoned(const fs::path& folder) {
  if (!is_folder(folder)) return;
  for (const std::string& name : list_folder(folder)) {
    try {
      if (name.starts_with(kPrefix) && is_abandoned(folder / name)) remove_tree(folder / name);
    } catch (const Error&) {
      continue;  // Another user's, or just cleared by another job.
    }
  }
}

fs::path Staging::path_for(const Output& output) const {
  return staging_ / "new" / (output.name + ".partial");
}

void Staging::commit(std::span<const Output> outputs, std::span<const std::string> displaced,
                     bool sync) {
  const auto is_displaced = [&](const std::string& name) {
    return std::ranges::find(displaced, name) != displaced.end();
  };
  // One file is replaced in one step. With more, the old ones go first, so that old and new are
  // never seen together.
  const bool is_atomic = outputs.size() == 1;
  for (const std::string& name : displaced) {
    if ((is_atomic && name == outputs[0].name) || !is_present(folder_ / name)) continue;
    make_folder((staging_ / kDisplacedName / name).parent_path());
    move(folder_ / name, staging_ / kDisplacedName / name);
  }

  std::set<fs::path> touched_folders;
  for (const Output& output : outputs) {
    const fs::path target = folder_ / output.name;
    if (is_present(target) && !is_displaced(output.name)) {
      throw already_exists("{}: it appeared while the output was being written", target.string());
    }
    make_folders(target.parent_path());
    move(path_for(output), target);
    touched_folders.insert(target.parent_path());
  }

  for (const fs::path& made : made_folders_) touched_folders.insert(made / "..");
  // A file that was replaced in one step cannot be put back, so the new one must stay.
  if (is_atomic && is_displaced(outputs[0].name)) moves_to_undo_.pop_back();
  if (sync) std::ranges::for_each(touched_folders, sync_folder);
  moves_to_undo_.clear();
  made_folders_.clear();
}

void Staging::make_folders(const fs::path& folder) {
  if (folder.empty() || is_folder(folder)) return;
  make_folders(folder.parent_path());
  if (is_folder(folder)) return;  // A name that ends in a slash.
  make_folder(folder);
  made_folders_.push_back(folder);
}

void Staging::move(const fs::path& from, const fs::path& to) {
  move_file(from, to);
  moves_to_undo_.emplace_back(to, from);
}

void Staging::discard() noexcept {
  std::error_code code;
  for (const auto& [from, to] : std::views::reverse(moves_to_undo_)) {
    fs::rename(from, to, code);
    if (code) return;  // The earlier output may still be in the staging folder.
  }
  lock_.reset();
  fs::remove_all(staging_, code);
  for (const fs::path& made : std::views::reverse(made_folders_)) fs::remove(made, code);
}

}  // namespace reshard
