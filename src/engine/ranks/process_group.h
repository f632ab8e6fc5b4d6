// The processes that share one job. The caller supplies the calls that they need, so
// there is no network code here. Every rank makes the same calls in the same order.
#pragma once

#include <functional>

#include "engine/ranks/packet.h"

namespace reshard {

/// A handle to the ranks of a job. Its copies refer to the same group.
class ProcessGroup {
 public:
  /// Waits for all ranks, and returns what each of them gave.
  using AllGather = std::function<std::vector<std::string>(const std::string&)>;

  /// Fills `into` from a file that another rank has. Many threads may call it at once.
  using ReadFromRank =
      std::function<void(int rank, const std::string& path, int64_t offset, std::span<char> into)>;
  /// Makes this rank answer such reads from now on. All ranks call it together.
  using ShareFiles = std::function<ReadFromRank()>;

  /// Makes a group of this process alone.
  ProcessGroup() = default;
  ProcessGroup(int rank, int size, AllGather all_gather, ShareFiles share_files = {});

  int rank() const { return rank_; }
  bool is_alone() const { return size_ == 1; }
  bool is_leader() const { return rank_ == 0; }
  bool can_share_files() const { return !is_alone() && link_->share_files; }
  ReadFromRank start_sharing_files() const { return link_->share_files(); }

  /// Sends `packet`, and returns every rank's. Throws if a rank has failed or has another `topic`.
  std::vector<Packet> exchange(std::string_view topic, const Packet& packet = {}) const;
  /// Throws unless all ranks give the same fingerprint. `what` names it in the error.
  void require_same(std::string_view what, std::string_view fingerprint) const;

  /// Runs a job so that it either returns on all ranks or throws on all. If it fails here, the
  /// other ranks get the error with its options spelled by `speller`.
  void run(const std::function<void()>& job, Speller speller = spell_as_field) const;
  /// Waits until the job has ended on all ranks. The leader succeeds even if a rank is lost now.
  void finish() const;
  /// Makes the other ranks throw `error` at their next exchange, unless the group has failed.
  void give_up(const Error& error) const;

  /// Flags the tasks that fall to this rank, so that all ranks get about the same total size.
  std::vector<bool> share_of(std::span<const int64_t> sizes) const;

  template <typename Task, typename SizeOf>
  std::vector<Task> share_of(std::vector<Task> tasks, const SizeOf& size_of) const {
    const auto sizes = mapped(tasks, [&](const Task& task) { return std::invoke(size_of, task); });
    const std::vector<bool> is_own = share_of(sizes);
    std::vector<Task> own;
    for (size_t i = 0; i < tasks.size(); ++i) {
      if (is_own[i]) own.push_back(std::move(tasks[i]));
    }
    return own;
  }

 private:
  struct Link {
    AllGather all_gather;
    ShareFiles share_files;
    /// Set once the group has failed. The other ranks then make no further exchange.
    bool is_broken = false;
    bool has_lost_rank = false;
  };

  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<Link> link_;
};

}  // namespace reshard
