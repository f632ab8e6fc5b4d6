#include "core/box.h"

#include <algorithm>
#include <numeric>

#include "support/failures.h"
#include "support/model.h"

namespace reshard {
namespace {

/// The row-major positions of a box's elements.
Dims positions_of(const Box& box, const Dims& shape) {
  const Dims strides = dense_strides(shape);
  Dims positions;
  for_each_index(box.shape, [&](const Dims& index) {
    positions.push_back(dot(box.origin, strides) + dot(index, strides));
  });
  return positions;
}

TEST(Box, IndicesCountUpInRowMajorOrder) {
  Dims index{0, 0};
  std::vector<Dims> seen{index};
  while (next_index(index, Dims{2, 2})) seen.push_back(index);
  EXPECT_EQ(seen, (std::vector<Dims>{{0, 0}, {0, 1}, {1, 0}, {1, 1}}));
  EXPECT_EQ(dense_strides(Dims{2, 3, 4}, 2), (Dims{24, 8, 2}));
  EXPECT_EQ(dense_strides(Dims{2, 0, 4}), (Dims{4, 4, 1}));
}

TEST(Box, ARangeBecomesFewBoxesThatFollowEachOther) {
  Random random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    const Dims shape = random.shape();
    const int64_t begin = random.between(0, numel_of(shape));
    const int64_t end = random.between(begin, numel_of(shape));
    SCOPED_TRACE(formatted("{} to {} of {}", begin, end, to_string(shape)));

    const std::vector<Box> boxes = boxes_of_range(shape, begin, end);
    Dims positions;
    for (const Box& box : boxes) {
      ASSERT_TRUE(box.fits_in(shape) && !box.is_empty());
      std::ranges::copy(positions_of(box, shape), std::back_inserter(positions));
    }
    Dims expected(end - begin);
    std::iota(expected.begin(), expected.end(), begin);
    ASSERT_EQ(positions, expected);
    ASSERT_LE(std::ssize(boxes), std::max<int64_t>(1, (2 * std::ssize(shape)) - 1));
  }
}

TEST(Box, ChunksAreThoseOfTorch) {
  const Box box{{10}, {5}};
  EXPECT_EQ(box.chunk(0, 4, 0), (Box{{10}, {2}}));
  EXPECT_EQ(box.chunk(0, 4, 2), (Box{{14}, {1}}));
  EXPECT_EQ(box.chunk(0, 4, 3), (Box{{15}, {0}}));
}

TEST(Box, ChunksMeetWhateverTheirNumber) {
  for (int64_t size = 0; size < 20; ++size) {
    for (int64_t parts = 1; parts < 24; ++parts) {
      int64_t reached = 3;
      for (int64_t index = 0; index < parts; ++index) {
        const Box chunk = Box{{1, 3}, {2, size}}.chunk(1, parts, index);
        ASSERT_EQ(chunk.origin, (Dims{1, reached}));
        reached = chunk.end(1);
      }
      ASSERT_EQ(reached, 3 + size);
    }
  }
}

TEST(Box, NumbersThatWouldWrapDoNotFit) {
  EXPECT_TRUE((Box{{4}, {0}}.fits_in({4})));
  for (const Box& box : {Box{{INT64_MAX}, {INT64_MAX}}, Box{{1}, {INT64_MAX}}, Box{{-1}, {2}},
                         Box{{2}, {-1}}, Box{{0, 0}, {1}}, Box{{3}, {2}}}) {
    EXPECT_FALSE(box.fits_in({4}));
  }
}

TEST(Box, AbsurdShapesAreRefusedEvenWhenEmpty) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_EQ(checked_numel({}), 1);
  EXPECT_EQ(checked_numel({kHuge, 0}), 0);
  EXPECT_TRUE(is_malformed("64 bits", [] { checked_numel({kHuge, 0, kHuge}); }));
  EXPECT_TRUE(is_malformed("negative", [] { checked_numel({-2, -2}); }));
  EXPECT_TRUE(is_malformed("dimensions", [] { checked_numel(Dims(kMaxRank + 1, 1)); }));
  EXPECT_TRUE(is_malformed("64 bits", [] { checked_add(INT64_MAX, 1); }));
}

}  // namespace
}  // namespace reshard
