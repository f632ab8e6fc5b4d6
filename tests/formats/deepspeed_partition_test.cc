#include <algorithm>

#include "engine/read/gather.h"
#include "formats/deepspeed/partition.h"
#include "support/failures.h"
#include "support/random.h"

namespace reshard::deepspeed {
namespace {

constexpr DType kDType = DType::kUInt8;

/// Parameters of one byte per element, some of them empty or shorter than the number of ranks.
struct Group {
  Dims numels;
  Dims gaps;
  std::vector<std::string> bytes;
  std::vector<Tensor> tensors;

  Group(Random& random, bool has_gaps) {
    for (int64_t left = random.between(1, 6); left > 0; --left) {
      const int64_t numel = random.between(0, random.one_in(3) ? 2 : 40);
      numels.push_back(numel);
      if (has_gaps) gaps.push_back(random.between(0, 7));
      bytes.push_back(random.bytes(numel));
      tensors.push_back(Tensor::literal(kDType, {numel}, bytes.back()));
    }
  }

  std::string stage2_slice(int64_t rank, int64_t ranks) const {
    std::string flat;
    for (size_t i = 0; i < bytes.size(); ++i)
      flat += bytes[i] + std::string(gaps.empty() ? 0 : gaps[i], '\0');
    return share_of(flat, rank, ranks, 2 * ranks);
  }

  std::string stage3_slice(int64_t rank, int64_t ranks) const {
    std::string slice;
    for (const std::string& parameter : bytes) slice += share_of(parameter, rank, ranks, ranks);
    return slice;
  }

  static std::string share_of(std::string whole, int64_t rank, int64_t ranks, int64_t multiple) {
    while (std::ssize(whole) % multiple != 0) whole += '\0';
    const int64_t length = std::ssize(whole) / ranks;
    return whole.substr(rank * length, length);
  }
};

TEST(ZeroPartition, SlicesAreThoseOfPlainPaddingAndJoinWithoutIt) {
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const bool is_stage3 = random.one_in(2);
    const int64_t ranks = random.between(1, 9);
    const Group group(random, !is_stage3 && random.one_in(3));
    const Partition partition(group.numels, group.gaps, ranks, is_stage3);
    std::vector<Tensor> slices;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const Tensor slice = partition.slice_of(group.tensors, rank);
      ASSERT_EQ(read_bytes(slice),
                is_stage3 ? group.stage3_slice(rank, ranks) : group.stage2_slice(rank, ranks));
      slices.push_back(slice.narrow(0, 0, partition.used_numel(rank)));
    }
    std::vector<std::string> joined;
    std::ranges::transform(partition.join(slices), std::back_inserter(joined),
                           [](const Tensor& tensor) { return read_bytes(tensor); });
    ASSERT_EQ(joined, group.bytes);
  }
}

TEST(ZeroPartition, FragmentsSpellEachParameterInTheOrderOfTheRanks) {
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    const int64_t ranks = random.between(1, 9);
    const Group group(random, random.one_in(2));
    const Partition partition(group.numels, group.gaps, ranks, /*is_stage3=*/false);
    for (size_t i = 0; i < group.bytes.size(); ++i) {
      std::string spelled;
      for (int64_t rank = 0; rank < ranks; ++rank) {
        const auto [start, length] = partition.fragment(i, rank);
        spelled += group.stage2_slice(rank, ranks).substr(start, length);
      }
      ASSERT_EQ(spelled, group.bytes[i]) << "seed " << seed;
    }
  }
}

TEST(ZeroPartition, RoundRobinDealsTheParametersLikeCards) {
  EXPECT_EQ(round_robin_order(7, 3), (std::vector<size_t>{0, 3, 6, 1, 4, 2, 5}));
  EXPECT_EQ(round_robin_order(2, 5), (std::vector<size_t>{0, 1}));
}

TEST(ZeroPartition, ASubGroupEndsWithTheParameterThatFillsIt) {
  EXPECT_EQ(sub_group_lengths({9, 10, 1, 40, 3}, /*ranks=*/2, /*sub_group_size=*/10),
            (std::vector<size_t>{2, 2, 1}));
}

}  // namespace
}  // namespace reshard::deepspeed
