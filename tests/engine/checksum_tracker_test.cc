#include "engine/read/checksum_tracker.h"

#include <thread>

#include "kernels/crc.h"
#include "support/failures.h"
#include "support/fake_source.h"
#include "support/random.h"

namespace reshard {
namespace {

using Ranges = std::vector<std::pair<int64_t, int64_t>>;

std::shared_ptr<FakeSource> summed_source(int64_t size, bool is_corrupt = false) {
  std::string bytes = Random(size).bytes(size);
  const uint32_t crc = crc_of(bytes);
  if (is_corrupt) bytes[size / 2] ^= 1;
  return fake_source(bytes, {.crc = crc});
}

void record(ChecksumTracker& tracker, const Source& source, const Ranges& ranges) {
  for (const auto& [offset, size] : ranges) {
    tracker.record(source, *source.open(), offset, source.read(offset, size));
  }
}

/// Ranges that cover `size` bytes, some of them several times, in no order.
Ranges random_cover(Random& random, int64_t size) {
  std::vector<Box> boxes = random.partition({size});
  for (int64_t i = random.between(0, 8); i > 0; --i) boxes.push_back(random.box_in({size}));
  random.shuffle(boxes);
  Ranges ranges;
  for (const Box& box : boxes) ranges.emplace_back(box.origin[0], box.shape[0]);
  return ranges;
}

TEST(Crc, SharesAddUpToTheSumOfZip) {
  EXPECT_EQ(crc_of("123456789"), 0xCBF43926);
  EXPECT_EQ(crc_of("6789", crc_of("", crc_of("12345"))), 0xCBF43926);
  EXPECT_EQ(crc_share("89", 0) ^ crc_share("123", 6) ^ crc_share("4567", 2), 0xCBF43926);
}

TEST(Crc, AShareCanPrecedeMoreThanFourGibibytes) {
  // The sum of the byte 1 followed by 2^32 zeros, less that of the zeros, from zlib in one pass.
  EXPECT_EQ(crc_share("\1", int64_t{1} << 32), 0x8AC0CC33U);
}

TEST(ChecksumTracker, PiecesMayComeInAnyOrderAndOverlap) {
  Random random(1);
  for (int64_t size = 1; size < 300; ++size) {
    const auto source = summed_source(size);
    ChecksumTracker tracker;
    record(tracker, *source, random_cover(random, size));
    ASSERT_EQ(tracker.checked_bytes(), size);
    ASSERT_EQ(tracker.unchecked_bytes(), 0);
  }
}

TEST(ChecksumTracker, OneWrongBitIsFoundInAnyOrder) {
  Random random(2);
  for (int64_t size = 1; size < 100; ++size) {
    const auto source = summed_source(size, /*is_corrupt=*/true);
    ChecksumTracker tracker;
    ASSERT_TRUE(fails(ErrorKind::kDamaged, "fake.pt: CRC mismatch",
                      [&] { record(tracker, *source, random_cover(random, size)); }));
  }
}

TEST(ChecksumTracker, ThreadsMayRecordTheSameBytes) {
  constexpr int64_t kSize = 100000;
  const auto source = summed_source(kSize);
  Random random(3);
  for (int trial = 0; trial < 20; ++trial) {
    ChecksumTracker tracker;
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread(
          [&, ranges = random_cover(random, kSize)] { record(tracker, *source, ranges); });
    }
    threads.clear();
    ASSERT_EQ(tracker.checked_bytes(), kSize);
  }
}

TEST(ChecksumTracker, APartlyReadSourceIsUncheckedUntilItsGapsAreRead) {
  const auto source = summed_source(100);
  ChecksumTracker tracker;
  record(tracker, *source, {{50, 10}, {10, 20}, {30, 5}});
  EXPECT_EQ(tracker.checked_bytes(), 0);
  EXPECT_EQ(tracker.unchecked_bytes(), 35);
  EXPECT_EQ(tracker.gaps_in(*source), (Ranges{{0, 10}, {35, 15}, {60, 40}}));

  record(tracker, *source, tracker.gaps_in(*source));
  EXPECT_EQ(tracker.checked_bytes(), 100);
  EXPECT_TRUE(tracker.worth_finishing().empty());
}

TEST(ChecksumTracker, ALargeSourceIsWorthFinishingOnceMostIsRead) {
  const auto source = summed_source(3 << 20);
  ChecksumTracker tracker;
  record(tracker, *source, {{0, 1 << 20}});
  EXPECT_TRUE(tracker.worth_finishing().empty());
  record(tracker, *source, {{1 << 20, 600000}});
  EXPECT_EQ(tracker.worth_finishing(), std::vector<const Source*>{source.get()});
}

TEST(ChecksumTracker, MorePiecesThanItRemembersStillAddUp) {
  constexpr int64_t kPieces = 10000;
  const auto source = summed_source(2 * kPieces);
  ChecksumTracker tracker;
  for (int64_t i = 0; i < kPieces; ++i) record(tracker, *source, {{2 * i, 1}});
  const Ranges gaps = tracker.gaps_in(*source);
  EXPECT_LT(std::ssize(gaps), kPieces);
  record(tracker, *source, gaps);
  EXPECT_EQ(tracker.checked_bytes(), 2 * kPieces);
}

TEST(ChecksumTracker, OnlyBytesFromFilesCountAsUnchecked) {
  ChecksumTracker tracker;
  record(tracker, *fake_source("file"), {{0, 4}});
  record(tracker, *memory_source("header"), {{0, 6}});
  EXPECT_EQ(tracker.unchecked_bytes(), 4);
}

}  // namespace
}  // namespace reshard
