#include "engine/ranks/process_group.h"

#include <algorithm>
#include <numeric>
#include <queue>

#include "base/text.h"
#include "core/box.h"

namespace reshard {
namespace {

constexpr std::string_view kFailure = "failure";

Error disagreement(std::string_view what, std::span<const std::string> ranks) {
  return usage_error("the ranks do not agree on {}: that of rank 0 is not that of rank {}", what,
                     join(ranks, ", "))
      .with_hint("all must run the same release with the same options, and see the same files");
}

}  // namespace

ProcessGroup::ProcessGroup(int rank, int size, AllGather all_gather, ShareFiles share_files)
    : rank_(rank),
      size_(size),
      link_(std::make_shared<Link>(Link{std::move(all_gather), std::move(share_files)})) {}

std::vector<Packet> ProcessGroup::exchange(std::string_view topic, const Packet& packet) const {
  if (is_alone()) return {packet};
  // All ranks see the same packets, so all throw or none does.
  link_->is_broken = link_->has_lost_rank = true;
  std::vector<std::string> gathered =
      link_->all_gather(Packet().put_text(topic).bytes() + packet.bytes());
  link_->has_lost_rank = false;
  std::vector<Packet> packets;
  std::vector<std::string> elsewhere;
  std::string leaders_topic;
  for (std::string& bytes : gathered) {
    const size_t rank = packets.size();
    const std::string own_topic = packets.emplace_back(std::move(bytes)).take_text();
    if (rank == 0) leaders_topic = own_topic;
    if (own_topic != leaders_topic) elsewhere.push_back(std::to_string(rank));
    if (own_topic != kFailure) continue;
    Error::Parts failure = packets.back().take_error().parts();
    failure.message = message("rank {}: {}", rank, failure.message);
    throw Error(failure);
  }
  if (!elsewhere.empty()) throw disagreement("the job", elsewhere);
  link_->is_broken = false;
  return packets;
}

void ProcessGroup::require_same(std::string_view what, std::string_view fingerprint) const {
  std::vector<Packet> all = exchange(what, Packet().put_text(fingerprint));
  const std::string leaders = all[0].take_text();
  std::vector<std::string> others;
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank].take_text() != leaders) others.push_back(std::to_string(rank));
  }
  if (others.empty()) return;
  link_->is_broken = true;
  throw disagreement(what, others);
}

void ProcessGroup::run(const std::function<void()>& job, Speller speller) const {
  try {
    job();
  } catch (const Error& error) {
    give_up(error.spelled(speller));
    throw;
  } catch (const std::exception& error) {
    give_up({ErrorKind::kSystem, error.what()});
    throw;
  }
  finish();
}

void ProcessGroup::finish() const {
  try {
    exchange("the end");
  } catch (const Error&) {
    if (!is_leader() || !link_->has_lost_rank) throw;
  }
}

void ProcessGroup::give_up(const Error& error) const {
  if (is_alone() || std::exchange(link_->is_broken, true)) return;
  try {
    link_->all_gather(Packet().put_text(kFailure).put_error(error).bytes());
  } catch (const Error&) {
    return;  // The others are gone, and the first error says more.
  }
}

/// From the largest task down, each goes to the rank that has the least so far.
std::vector<bool> ProcessGroup::share_of(std::span<const int64_t> sizes) const {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return sizes[i]; });
  using Load = std::pair<int64_t, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int rank = 0; rank < size_; ++rank) loads.emplace(0, rank);
  std::vector<bool> is_own(sizes.size());
  for (const size_t task : order) {
    const auto [load, rank] = loads.top();
    loads.pop();
    loads.emplace(checked_add(load, sizes[task]), rank);
    is_own[task] = rank == rank_;
  }
  return is_own;
}

}  // namespace reshard
