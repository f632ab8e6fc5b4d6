#include "engine/read/fetch.h"

#include <numeric>

#include "storage/input_file.h"
#include "support/failures.h"
#include "support/files.h"
#include "support/random.h"

namespace reshard {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

/// A remote file of random bytes, in a job with the smallest budget.
struct RemoteFile {
  explicit RemoteFile(int64_t size_bytes) {
    const std::string pattern = Random(1).bytes(65521);
    while (std::ssize(bytes) < size_bytes) bytes += pattern;
    put_file(folder / "file", bytes);
    source = open_file(folder / "file");
    folder.store().before_call = [this](std::string_view call, const std::string& path) {
      if (call == "read" && ++requests == failing) throw system_failure("{}: it is down", path);
    };
  }

  /// Reads an extent in each step, and foresees `guesses` for them.
  void read(const std::vector<Extent>& extents, const std::vector<Extent>& guesses) {
    WorkerPool pool(folder.context());
    const auto read_one = [&](int64_t i, int /*worker*/) {
      const Extent& one = extents[i];
      EXPECT_TRUE(source->read(one.begin, one.size_bytes()) ==
                  std::string_view(bytes).substr(one.begin, one.size_bytes()));
    };
    const auto foresee = [&](int64_t i, Reads& reads) { reads.extents.push_back(guesses[i]); };
    run_reads({{{std::ssize(extents), read_one}, foresee}}, pool, {.is_remote = true});
  }

  std::vector<Extent> pieces_of(int64_t size_bytes) const {
    std::vector<Extent> pieces;
    for (int64_t at = 0; at + size_bytes <= std::ssize(bytes); at += size_bytes)
      pieces.push_back({source.get(), at, at + size_bytes});
    return pieces;
  }

  ScratchFolder folder{{.threads = 3, .memory_bytes = 192 * kMebibyte}, MemoryStore::kBucket};
  std::string bytes;
  SourcePtr source;
  std::atomic<int> requests = 0;
  int failing = 0;
};

TEST(Fetch, NeighboursShareRequestsAcrossSeveralStretches) {
  RemoteFile file(40 * kMebibyte);
  file.read(file.pieces_of(100000), file.pieces_of(100000));
  EXPECT_LE(file.requests, 6);
}

TEST(Fetch, WrongGuessesChangeNoByte) {
  RemoteFile file(20 * kMebibyte);
  for (int seed = 0; seed < 6; ++seed) {
    Random random(seed);
    const auto any_extent = [&] {
      const int64_t begin = random.between(0, std::ssize(file.bytes) - 1);
      const int64_t size = random.between(0, random.pick({10, 100000, 18 << 20}));
      return Extent{file.source.get(), begin, std::min(begin + size, std::ssize(file.bytes))};
    };
    std::vector<Extent> extents(8);
    std::ranges::generate(extents, any_extent);
    file.read(extents, mapped(extents, [&](const Extent& one) {
                return random.one_in(2) ? one : any_extent();
              }));
  }
}

TEST(Fetch, AFailedRequestIsThrownByTheStepThatNeedsIt) {
  RemoteFile file(20 * kMebibyte);
  file.failing = 2;
  EXPECT_TRUE(fails(ErrorKind::kSystem, "it is down",
                    [&] { file.read(file.pieces_of(kMebibyte), file.pieces_of(kMebibyte)); }));
}

TEST(Fetch, UnforeseenReadsInOrderGrowTheirRequests) {
  RemoteFile file(8 * kMebibyte);
  const std::unique_ptr<Source::Reader> reader = file.source->open();
  std::string block(10000, '\0');
  for (const Extent& one : file.pieces_of(std::ssize(block))) {
    reader->read(one.begin, block);
    ASSERT_TRUE(block == file.bytes.substr(one.begin, block.size()));
  }
  EXPECT_LE(file.requests, 14);
}

TEST(Fetch, CombinedTasksKeepEveryStepAndItsOrder) {
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    std::vector<Dims> seen(random.between(1, 5));
    std::vector<Dims> expected;
    std::vector<ReadTask> tasks;
    for (Dims& steps : seen) {
      Dims& all = expected.emplace_back(random.between(0, 12));
      std::iota(all.begin(), all.end(), 0);
      tasks.push_back({{std::ssize(all), [&steps](int64_t step, int) { steps.push_back(step); }}});
    }
    const ReadTask one = random.one_in(2) ? side_by_side(tasks) : one_after_another(tasks);
    for (int64_t step = 0; step < one.task.steps; ++step) one.task.run(step, 0);
    ASSERT_EQ(seen, expected) << "seed " << seed;
  }
}

}  // namespace
}  // namespace reshard
