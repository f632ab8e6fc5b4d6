#include "core/partition.h"

#include <numeric>

#include "engine/read/gather.h"
#include "support/failures.h"
#include "support/model.h"

namespace reshard {
namespace {

using enum DType;

/// Where index `local` of a rank lies in the whole, if each rank has `own[j]` of section `j`.
int64_t whole_index(int64_t local, const Dims& own, int64_t rank, int64_t ranks) {
  int64_t begin = 0;
  size_t section = 0;
  for (; local >= own[section]; ++section) {
    local -= own[section];
    begin += own[section] * ranks;
  }
  return begin + (rank * own[section]) + local;
}

TEST(Cut, ARankHasItsPartOfEachSectionAndJoiningUndoesThat) {
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    Dims part_shape(random.between(1, 3));
    for (int64_t& length : part_shape) length = random.between(1, 4);
    const size_t axis = random.between(0, std::ssize(part_shape) - 1);
    const int64_t ranks = random.between(1, 6);
    const int64_t unit = random.between(1, 3);
    Cut cut{axis, Dims(random.between(1, 4))};
    Dims own;
    for (int64_t& section : cut.sections) {
      section = seed % 2 == 0 ? 1 : random.between(1, 4);
      own.push_back(section * unit);
    }
    part_shape[axis] = std::accumulate(own.begin(), own.end(), int64_t{0});
    Dims shape = part_shape;
    shape[axis] *= ranks;
    const std::string bytes = random.bytes(2 * numel_of(shape));
    const Tensor whole = Tensor::literal(kBFloat16, shape, bytes);
    ASSERT_EQ(cut.most_parts(shape) % ranks, 0) << "seed " << seed;

    const Dims strides = dense_strides(shape);
    std::vector<Tensor> parts;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      std::string expected;
      for_each_index(part_shape, [&](Dims index) {
        index[axis] = whole_index(index[axis], own, rank, ranks);
        const int64_t at =
            std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
        expected += bytes.substr(2 * at, 2);
      });
      const Tensor part = cut.part_of(whole, rank, ranks);
      ASSERT_EQ(part.shape(), part_shape) << "seed " << seed;
      ASSERT_TRUE(read_bytes(part) == expected) << "seed " << seed;
      parts.push_back(Tensor::literal(kBFloat16, part_shape, expected));
    }
    ASSERT_EQ(cut.join(parts).shape(), shape) << "seed " << seed;
    ASSERT_TRUE(read_bytes(cut.join(parts)) == bytes) << "seed " << seed;
  }
}

TEST(Cut, StrideThreeIsNotAPlainConcatenation) {
  const Tensor whole = Tensor::literal(kUInt8, {12}, "qqQQkkKKvvVV");
  EXPECT_EQ(read_bytes(Cut{0, {1, 1, 1}}.part_of(whole, 1, 2)), "QQKKVV");
}

TEST(Cut, TheRanksMustDivideEverySection) {
  EXPECT_EQ((Cut{0, {4, 1, 1}}.most_parts({36, 5})), 6);
  EXPECT_EQ((Cut{1}.most_parts({36, 5})), 5);
  EXPECT_EQ(Cut().most_parts({36, 5}), 0);
}

TEST(Cut, RefusesShapesThatDoNotFit) {
  EXPECT_TRUE(is_malformed("axis 1", [] { Cut{1}.most_parts({8}); }));
  EXPECT_TRUE(is_malformed("proportions", [] { Cut{0, {1, 1, 1}}.most_parts({8}); }));
  const std::vector parts{Tensor::zeros(kFloat32, {2}), Tensor::zeros(kFloat32, {3})};
  EXPECT_TRUE(is_malformed("on another", [&] { Cut{0}.join(parts); }));
}

TEST(FindRule, TheFirstThatMatchesTheWholeNameWins) {
  const std::vector<Rule> rules{{{"a.bias", "b.*"}}, {{"*.weight"}}};
  EXPECT_EQ(find_rule(rules, "b.weight"), &rules.front());
  EXPECT_EQ(find_rule(rules, "a.weight"), &rules.back());
  EXPECT_EQ(find_rule(rules, "a.weight_scale"), nullptr);
}

}  // namespace
}  // namespace reshard
