// Each formula, with its kernels, against a scalar reference. Results must have the same bits,
// however the engine cuts its work.
#include "transforms/arithmetic/formulas.h"

#include <cmath>

#include "engine/read/gather.h"
#include "support/failures.h"
#include "support/random.h"

namespace reshard {
namespace {

using Floats = std::vector<float>;

constexpr uint64_t kFormulaSeeds = 40;

Floats random_floats(Random& random, int64_t count) {
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random.between(-9999, 9999)) / 777;
  return values;
}

Tensor tensor_of(const Floats& values, Dims shape) {
  return float32_literal(values).reshape(std::move(shape));
}

/// Reads in ranges of random sizes, through a scratch buffer of a random size, to an odd address.
void expect_values(Random& random, const Tensor& tensor, const Floats& expected) {
  ASSERT_EQ(tensor.numel(), std::ssize(expected));
  Gatherer gatherer(nullptr, random.pick<int64_t>({4, 100, 4096, kWindowBytes}));
  std::string bytes(tensor.size_bytes() + 1, '\0');
  for (int64_t begin = 0; begin < tensor.numel();) {
    const int64_t end = random.between(begin + 1, tensor.numel());
    gatherer.gather_range(tensor, begin, end, bytes.data() + 1 + (4 * begin));
    begin = end;
  }
  EXPECT_TRUE(bytes.substr(1) == read_bytes(float32_literal(expected)));
}

/// Keeps a compiler from fusing the product with an addition.
template <typename Real>
Real product_of(Real left, Real right) {
  const volatile Real product = left * right;
  return product;
}

TEST(Formulas, AddAProduct) {
  for (uint64_t seed = 0; seed < kFormulaSeeds; ++seed) {
    Random random(seed);
    const int64_t rows = random.between(1, 11);
    const int64_t columns = random.between(1, 150);
    const int64_t rank = random.between(1, 9);
    const Floats matrix = random_floats(random, rows * columns);
    const Floats left = random_floats(random, rows * rank);
    const Floats right = random_floats(random, rank * columns);
    Floats expected = matrix;
    for (int64_t at = 0; at < rows * columns; ++at) {
      float sum = 0;
      for (int64_t k = 0; k < rank; ++k)
        sum += product_of(left[(at / columns * rank) + k], right[(k * columns) + (at % columns)]);
      expected[at] += product_of(sum, 0.3F);
    }
    expect_values(random,
                  plus_product(tensor_of(matrix, {rows, columns}), tensor_of(left, {rows, rank}),
                               tensor_of(right, {rank, columns}), 0.3),
                  expected);
  }
}

TEST(Formulas, SumInFloat64) {
  for (uint64_t seed = 0; seed < kFormulaSeeds; ++seed) {
    Random random(seed);
    const int64_t count = random.between(1, 1200);
    const DType dtype = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
    std::vector<Tensor> tensors;
    std::vector<double> weights;
    std::vector<double> sums(count, -0.0);
    for (int64_t left = random.between(1, 14); left > 0; --left) {
      tensors.push_back(float32_literal(random_floats(random, count)).cast(dtype));
      weights.push_back(static_cast<double>(random.between(1, 99)) / 70);
      const std::vector<double> values = read_numbers(tensors.back());
      for (int64_t i = 0; i < count; ++i) sums[i] += product_of(weights.back(), values[i]);
    }
    expect_values(random, weighted_sum(tensors, weights),
                  mapped(sums, [](double sum) { return static_cast<float>(sum); }));
  }
}

TEST(Formulas, GiveEachBlockItsFactor) {
  for (uint64_t seed = 0; seed < kFormulaSeeds; ++seed) {
    Random random(seed);
    const Dims shape{random.between(1, 3), random.between(1, 20), random.between(1, 70)};
    // The tall blocks take the path on which factors are cached.
    const BlockShape block{random.pick<int64_t>({1, 3, 9000}), random.between(1, 40)};
    const Dims grid = block.grid_for(shape);
    const Floats values = random_floats(random, numel_of(shape));
    const Floats factors = random_floats(random, numel_of(grid));
    Floats expected;
    Dims index(3);
    do {
      const Dims of_block{index[0], index[1] / block.rows, index[2] / block.columns};
      expected.push_back(values[expected.size()] * factors[dot(of_block, dense_strides(grid))]);
    } while (next_index(index, shape));
    expect_values(random,
                  by_blocks(BlockOperation::kMultiply, tensor_of(values, shape),
                            tensor_of(factors, grid), block),
                  expected);
  }
}

TEST(Formulas, FindScalesAndNorms) {
  for (uint64_t seed = 0; seed < kFormulaSeeds; ++seed) {
    Random random(seed);
    const Dims shape{random.between(1, 20), random.between(1, 70)};
    const BlockShape block{random.between(1, 8), random.between(2, 40)};
    const Dims grid = block.grid_for(shape);
    const Floats values = random_floats(random, numel_of(shape));
    Floats scales(numel_of(grid));
    std::vector<double> of_rows(shape[0]);
    std::vector<double> of_columns(shape[1]);
    for (int64_t at = 0; at < numel_of(shape); ++at) {
      const int64_t row = at / shape[1];
      const int64_t column = at % shape[1];
      float& scale = scales[(row / block.rows * grid[1]) + (column / block.columns)];
      scale = std::max(scale, std::abs(values[at]) / 448);
      of_rows[row] += double{values[at]} * values[at];
      of_columns[column] += double{values[at]} * values[at];
    }
    std::ranges::replace(scales, 0.0F, 1.0F);
    const auto root = [](double sum) { return static_cast<float>(std::sqrt(sum)); };
    const Tensor matrix = tensor_of(values, shape);
    expect_values(random, block_scales(matrix, block, 448, damaged("not finite")), scales);
    expect_values(random, row_norms(matrix), mapped(of_rows, root));
    expect_values(random, column_norms(matrix), mapped(of_columns, root));
  }
}

TEST(Formulas, LookUpCodes) {
  for (uint64_t seed = 0; seed < kFormulaSeeds; ++seed) {
    Random random(seed);
    const Packing packing =
        random.pick({Packing::kBytes, Packing::kLowNibbleFirst, Packing::kHighNibbleFirst});
    const bool are_bytes = packing == Packing::kBytes;
    const int64_t count = random.between(1, 200);
    const int64_t words = divide_up(count, are_bytes ? 4 : 8);
    const std::string bytes = random.bytes(4 * words);
    const Floats table = random_floats(random, are_bytes ? 256 : 16);
    Floats expected;
    for (int64_t i = 0; i < count; ++i) {
      const auto byte = static_cast<uint8_t>(bytes[are_bytes ? i : i / 2]);
      const bool is_high = (i % 2 == 0) == (packing == Packing::kHighNibbleFirst);
      const int nibble = is_high ? byte / 16 : byte % 16;
      expected.push_back(table[are_bytes ? byte : nibble]);
    }
    expect_values(random,
                  looked_up(Tensor::literal(DType::kInt32, {words}, bytes), packing, count,
                            float32_literal(table)),
                  expected);
  }
}

TEST(Formulas, DecodeMxfp4Transposed) {
  constexpr std::array<float, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (uint64_t seed = 0; seed < 10; ++seed) {
    Random random(seed);
    const Dims groups{random.between(1, 3), random.between(1, 70), random.between(1, 2)};
    const std::string codes = random.bytes(16 * numel_of(groups));
    std::string exponents(numel_of(groups), '\0');
    for (char& exponent : exponents) exponent = static_cast<char>(random.between(0, 250));
    Floats expected;
    Dims index(3);
    do {
      const int64_t at = (((index[0] * groups[1]) + index[2]) * groups[2] * 32) + index[1];
      const int code = static_cast<uint8_t>(codes[at / 2]) >> (at % 2 * 4) & 15;
      const float value =
          std::ldexp(kMagnitudes.at(code % 8), static_cast<uint8_t>(exponents[at / 32]) - 127);
      expected.push_back(code < 8 ? value : -value);
    } while (next_index(index, Dims{groups[0], 32 * groups[2], groups[1]}));
    expect_values(
        random,
        decoded_mxfp4(Tensor::literal(DType::kUInt8, {groups[0], groups[1], groups[2], 16}, codes),
                      Tensor::literal(DType::kUInt8, groups, exponents)),
        expected);
  }
}

}  // namespace
}  // namespace reshard
