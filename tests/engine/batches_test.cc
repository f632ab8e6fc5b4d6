#include "engine/read/batches.h"

#include <algorithm>

#include "base/prefetcher.h"
#include "engine/read/scanner.h"
#include "storage/input_file.h"
#include "support/failures.h"
#include "support/files.h"
#include "support/random.h"

namespace reshard {
namespace {

TEST(ReadInBatches, EachReadGetsItsOwnBytesWhereverItLies) {
  const ScratchFolder folder;
  Random random(1);
  const std::string bytes = random.bytes(3 * kWindowBytes);
  put_file(folder / "file", bytes);
  const SourcePtr file = open_file(folder / "file");
  Buffer buffer;
  for (int round = 0; round < 50; ++round) {
    std::vector<Extent> extents(random.between(1, 200));
    for (Extent& extent : extents) {
      const int64_t begin = random.between(0, file->size_bytes() - 1);
      extent = {file.get(), begin, begin + random.between(1, round % 2 == 0 ? 100 : 50000)};
    }
    std::ranges::sort(extents);
    size_t reads = 0;
    read_in_batches(extents, buffer, [&](size_t i) {
      // An extent is only an estimate, so a read may go beyond it.
      const std::string wanted =
          bytes.substr(extents[i].begin, extents[i].end - extents[i].begin + (round % 3));
      EXPECT_EQ(i, reads++);
      EXPECT_EQ(file->read(extents[i].begin, std::ssize(wanted)), wanted);
    });
    ASSERT_EQ(reads, extents.size());
  }
}

TEST(Scanner, APieceThatCannotBeReadDoesNotHideItsNeighbours) {
  const ScratchFolder folder;
  put_file(folder / "file", "aabbcc");
  const SourcePtr file = open_file(folder / "file");
  put_file(folder / "file", "aabb");
  std::vector<Scanner::Item> items;
  for (const int64_t offset : {0, 4, 2})
    items.push_back({Tensor::dense(file, DType::kUInt8, {2}, offset)});

  std::vector<std::string> seen(items.size());
  int errors = 0;
  Scanner(folder.context(), [&](const Error&) {
    ++errors;
  }).scan(items, [&](size_t item, int64_t /*first*/, std::span<const Elements> blocks) {
    seen[item] += blocks[0].bytes;
  });
  EXPECT_EQ(seen, (std::vector<std::string>{"aa", "", "bb"}));
  EXPECT_GT(errors, 0);
}

TEST(Prefetcher, ResultsAndFailuresComeInTheirTurn) {
  const ScratchFolder folder;
  Prefetcher<size_t> squares(folder.context(), 200, [](size_t i) {
    if (i % 70 == 69) throw damaged("number {}", i);
    return i * i;
  });
  for (size_t i = 0; i < 200; ++i) {
    if (i % 70 == 69) {
      EXPECT_TRUE(fails(ErrorKind::kDamaged, std::to_string(i), [&] { squares.next(); }));
    } else {
      EXPECT_EQ(squares.next(), i * i);
    }
  }
}

}  // namespace
}  // namespace reshard
