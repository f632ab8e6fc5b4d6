#include "engine/ranks/process_group.h"

#include <algorithm>
#include <barrier>
#include <thread>

#include "engine/read/read_into.h"
#include "kernels/crc.h"
#include "storage/local_store.h"
#include "support/failures.h"
#include "support/fake_source.h"
#include "support/random.h"

namespace reshard {
namespace {

/// Runs the ranks as threads, and returns the error of each.
std::vector<std::string> on_ranks(int size, const std::function<void(const ProcessGroup&)>& job) {
  std::vector<std::string> messages(size);
  std::vector<std::string> errors(size);
  std::barrier<> all_there(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      const ProcessGroup processes(rank, size, [&](const std::string& own) {
        messages[rank] = own;
        all_there.arrive_and_wait();
        std::vector<std::string> all = messages;
        all_there.arrive_and_wait();
        return all;
      });
      try {
        processes.run([&] { job(processes); });
      } catch (const Error& error) {
        errors[rank] = error.message();
      }
    });
  }
  threads.clear();
  return errors;
}

TEST(ProcessGroup, AFailureAtAnyPointReachesEveryRank) {
  for (int point = 0; point < 3; ++point) {
    const std::vector<std::string> errors = on_ranks(3, [&](const ProcessGroup& processes) {
      for (int step = 0; step < 3; ++step) {
        if (processes.rank() == 1 && step == point) throw damaged("bad");
        if (step < 2) processes.exchange("work");
      }
    });
    EXPECT_EQ(errors, (std::vector<std::string>{"rank 1: bad", "bad", "rank 1: bad"}));
  }
}

TEST(ProcessGroup, RanksAtDifferentPointsAllStop) {
  const auto job = [](const ProcessGroup& processes) {
    if (processes.rank() == 2) processes.exchange("more");
  };
  for (const std::string& error : on_ranks(3, job)) EXPECT_TRUE(error.ends_with("of rank 2"));
}

TEST(ProcessGroup, ARankLostAfterTheWorkIsDoneDoesNotUndoTheLeadersResult) {
  const ProcessGroup::AllGather lost = [](const std::string&) -> std::vector<std::string> {
    throw Error(ErrorKind::kSystem, "lost");
  };
  EXPECT_NO_THROW(ProcessGroup(0, 2, lost).run([] {}));
  EXPECT_TRUE(fails(ErrorKind::kSystem, "lost", [&] { ProcessGroup(1, 2, lost).run([] {}); }));
  const ProcessGroup leader(0, 2, lost);
  EXPECT_TRUE(
      fails(ErrorKind::kSystem, "lost", [&] { leader.run([&] { leader.exchange("work"); }); }));
}

TEST(ProcessGroup, EachTaskHasOneOwnerAndSharesDifferByNoMoreThanOneTask) {
  Random random(1);
  for (int round = 0; round < 200; ++round) {
    const auto ranks = static_cast<int>(random.between(1, 9));
    Dims sizes(random.between(1, 40));
    for (int64_t& size : sizes) size = random.between(0, 1000);
    Dims owners(sizes.size());
    Dims loads(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<bool> is_own = ProcessGroup(rank, ranks, nullptr).share_of(sizes);
      for (size_t task = 0; task < sizes.size(); ++task) {
        owners[task] += is_own[task] ? 1 : 0;
        loads[rank] += is_own[task] ? sizes[task] : 0;
      }
    }
    ASSERT_EQ(owners, Dims(sizes.size(), 1));
    ASSERT_LE(std::ranges::max(loads) - std::ranges::min(loads), std::ranges::max(sizes));
  }
}

TEST(ProcessGroup, PooledSumsCheckARecordOfWhichEachRankReadsAPart) {
  constexpr int kRanks = 3;
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const int64_t size = random.between(50, 500);
    std::string bytes = random.bytes(size);
    const uint32_t crc = crc_of(bytes);
    const bool is_corrupt = seed % 2 == 1;
    if (is_corrupt) bytes[random.between(0, size - 1)] ^= 1;
    std::vector<Box> boxes = random.partition({size});
    if (seed % 4 < 2) boxes.push_back(random.box_in({size}));

    std::atomic<int64_t> checked_bytes = 0;
    const std::vector<std::string> errors = on_ranks(kRanks, [&](const ProcessGroup& processes) {
      const auto source = fake_source(bytes, {.crc = crc});
      ChecksumTracker tracker;
      Gatherer gatherer(&tracker);
      for (size_t i = processes.rank(); i < boxes.size(); i += kRanks)
        gatherer.sum(*source, boxes[i].origin[0], boxes[i].shape[0]);
      tracker.share_among(processes);
      const auto context = make_context({.threads = 1});
      WorkerPool pool(*context);
      finish_checksums(tracker, pool, [&](int /*worker*/) -> Gatherer& { return gatherer; });
      checked_bytes += tracker.checked_bytes();
    });
    for (const std::string& error : errors)
      ASSERT_EQ(error.find("CRC mismatch") != std::string::npos, is_corrupt) << seed << error;
    if (!is_corrupt) {
      ASSERT_GE(checked_bytes, size) << seed;
    }
  }
}

}  // namespace
}  // namespace reshard
