#include <numeric>

#include "engine/read/gather.h"
#include "formats/deepspeed/affine_map.h"
#include "support/failures.h"
#include "support/random.h"

namespace reshard::deepspeed {
namespace {

/// A matrix whose rows or columns are equal blocks. Each rank has some of them, end to end.
struct Dealt {
  size_t axis;
  int64_t block;
  Dims shape;
  std::vector<Dims> blocks_by_rank;

  Value entry(Arena& arena) const {
    const Value ranks = arena.dict();
    for (const Dims& blocks : blocks_by_rank) {
      Dims piece = shape;
      Dims shard = shape;
      piece[axis] = block;
      shard[axis] = block * std::ssize(blocks);
      const auto place = [&](const Dims& outer, int64_t number) {
        const Dims strides = dense_strides(outer);
        return arena.list({arena.integer(number * block * strides[axis]), arena.integers(strides)});
      };
      const Value pieces = arena.list();
      for (int64_t i = 0; i < std::ssize(blocks); ++i) {
        arena.append(pieces, arena.dict({{"shape", arena.integers(piece)},
                                         {"source", place(shape, blocks[i])},
                                         {"dest", place(shard, i)}}));
      }
      arena.insert(ranks, arena.integer(std::ssize(ranks.pairs())),
                   arena.dict({{"shard_shape", arena.integers(shard)}, {"pieces", pieces}}));
    }
    return arena.dict({{"logical_shape", arena.integers(shape)}, {"ranks", ranks}});
  }

  AffineMap map() const {
    Arena arena;
    return AffineMap::parse(entry(arena));
  }

  Tensor shard_of(const Tensor& whole, int64_t rank) const {
    std::vector<Tensor> parts;
    for (const int64_t number : blocks_by_rank[rank])
      parts.push_back(whole.narrow(axis, number * block, block));
    return Tensor::concatenate(parts, axis);
  }
};

Dealt random_layout(Random& random, int64_t ranks, int64_t each) {
  Dealt dealt{static_cast<size_t>(random.between(0, 1)), random.between(1, 3),
              Dims(2, random.between(1, 4))};
  dealt.shape[dealt.axis] = dealt.block * ranks * each;
  Dims order(ranks * each);
  std::iota(order.begin(), order.end(), 0);
  if (random.one_in(2)) random.shuffle(order);
  dealt.blocks_by_rank.resize(ranks);
  for (int64_t i = 0; i < ranks * each; ++i) dealt.blocks_by_rank[i % ranks].push_back(order[i]);
  return dealt;
}

TEST(AffineMap, ShardsAreTheListedBlocksAndJoinAgain) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t ranks = random.between(1, 4);
    Dealt dealt = random_layout(random, ranks, random.between(1, 3));
    if (ranks > 1 && random.one_in(3))
      dealt.blocks_by_rank[1].push_back(dealt.blocks_by_rank[0][0]);
    const AffineMap map = dealt.map();
    const std::string bytes = random.bytes(numel_of(dealt.shape));
    const Tensor whole = Tensor::literal(DType::kUInt8, dealt.shape, bytes);
    std::vector<Tensor> shards;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      shards.push_back(dealt.shard_of(whole, rank));
      ASSERT_EQ(read_bytes(map.shard_of(whole, rank)), read_bytes(shards.back()));
    }
    ASSERT_EQ(read_bytes(map.join(shards, std::vector<std::string>(ranks))), bytes);
  }
}

TEST(AffineMap, AgreesWithACutExactlyIfBothTakeTheSameBlocks) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t ranks = random.between(2, 4);
    const int64_t sections = random.between(1, 3);
    const Dealt dealt = random_layout(random, ranks, sections);
    std::string bytes(numel_of(dealt.shape), '\0');
    std::iota(bytes.begin(), bytes.end(), '\0');
    const Tensor whole = Tensor::literal(DType::kUInt8, dealt.shape, bytes);
    const Cut cut{dealt.axis, Dims(sections, 1)};
    bool is_same = true;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      is_same = is_same && read_bytes(cut.part_of(whole, rank, ranks)) ==
                               read_bytes(dealt.shard_of(whole, rank));
    }
    ASSERT_EQ(dealt.map().agrees_with(cut), is_same);
  }
}

TEST(AffineMap, ABlockThatNoRankHasIsRefused) {
  EXPECT_THROW((Dealt{0, 2, {6, 3}, {{0}, {2}}}.map()), Malformed);
}

TEST(AffineMap, ABlockBeyondTheWholeIsRefused) {
  EXPECT_TRUE(is_malformed("outside", [] { Dealt{0, 2, {4, 3}, {{0}, {2}}}.map(); }));
}

}  // namespace
}  // namespace reshard::deepspeed
