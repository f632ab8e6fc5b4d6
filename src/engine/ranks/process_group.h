// The processes that share one job. The caller supplies the one collective call that they need, so
// there is no network code here. Every rank makes the same calls in the same order.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/ranks/packet.h"

namespace reshard {

/// Copies are the same process group.
class ProcessGroup {
 public:
  /// Waits for all ranks, and returns what each of them gave.
  using AllGather = std::function<std::vector<std::string>(const std::string&)>;

  /// A process on its own.
  ProcessGroup() = default;
  ProcessGroup(int rank, int size, AllGather all_gather);

  int rank() const { return rank_; }
  bool is_alone() const { return size_ == 1; }
  bool is_leader() const { return rank_ == 0; }

  /// Returns every rank's message. Throws if one has failed, or is at another `topic`.
  std::vector<Packet> exchange(std::string_view topic, const Packet& packet = {}) const;
  /// Throws unless all give the same fingerprint of `what`.
  void require_same(std::string_view what, std::string_view fingerprint) const;

  /// Runs a job, so that it either returns on all ranks or throws on all.
  /// The other ranks get its error as `speller` writes it.
  void run(const std::function<void()>& job, Speller speller = spell_as_field) const;
  /// Waits until the job has ended on all ranks. The leader's result stands even if one is lost
  /// now.
  void finish() const;
  /// Has the others throw `error` at their next exchange, unless the process group has already
  /// broken up.
  void give_up(const Error& error) const;

  /// Which of some tasks are this rank's, so that all ranks have about the same total size.
  std::vector<bool> share_of(std::span<const int64_t> sizes) const;

  template <typename Task, typename SizeOf>
  std::vector<Task> share_of(std::vector<Task> tasks, const SizeOf& size_of) const {
    std::vector<int64_t> sizes;
    sizes.reserve(tasks.size());
    for (const Task& task : tasks) sizes.push_back(std::invoke(size_of, task));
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
    /// Once set, the others are not listening.
    bool is_broken = false;
    bool has_lost_rank = false;
  };

  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<Link> link_;
};

}  // namespace reshard
