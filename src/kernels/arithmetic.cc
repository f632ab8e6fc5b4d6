#include "kernels/arithmetic.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/simd.h"
#include "kernels/small_floats.h"

namespace reshard {
namespace {

constexpr int64_t kLanes = 16;
/// The compiler maps this to as many registers as the processor needs for it.
using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;

/// Does `add_product` for one tile, whose sums all stay in registers. A `Part` is one float, or
/// several side by side.
template <int kRows, int kParts, typename Part>
[[gnu::always_inline]] inline void add_tile(float* result, int64_t result_stride,
                                            const MatrixView<const float>& left, const float* right,
                                            int64_t right_stride, float scale) {
  constexpr int64_t kWidth = std::is_same_v<Part, float> ? 1 : kLanes;
  Part sums[kRows][kParts] = {};  // NOLINT(*-avoid-c-arrays): a template would drop the vector size
  for (int64_t k = 0; k < left.columns; ++k) {
#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part) {
      Part factors;
      std::memcpy(&factors, right + (k * right_stride) + (part * kWidth), sizeof(Part));
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        sums[row][part] += factors * left.data[(row * left.stride) + k];
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part) {
      float* place = result + (row * result_stride) + (part * kWidth);
      Part values;
      std::memcpy(&values, place, sizeof(Part));
      values += sums[row][part] * scale;
      std::memcpy(place, &values, sizeof(Part));
    }
  }
}

/// Does `add_product` for `kRows` rows.
template <int kRows, int kParts>
[[gnu::always_inline]] inline void add_rows(MatrixView<float> result, MatrixView<const float> left,
                                            const MatrixView<const float>& right, float scale,
                                            int64_t first_row) {
  float* rows = result.data + (first_row * result.stride);
  left.data += first_row * left.stride;
  int64_t at = 0;
  for (; at + (kParts * kLanes) <= result.columns; at += kParts * kLanes) {
    add_tile<kRows, kParts, Lanes>(rows + at, result.stride, left, right.data + at, right.stride,
                                   scale);
  }
  for (; at < result.columns; ++at)
    add_tile<kRows, 1, float>(rows + at, result.stride, left, right.data + at, right.stride, scale);
}

template <typename Real>
[[gnu::always_inline]] inline void sum_up(std::span<const Real* const> operands,
                                          std::span<const double> weights, std::span<Real> result) {
  constexpr size_t kBatch = 512;
  alignas(64) std::array<double, kBatch> batch{};
  double* sums = batch.data();
  for (size_t at = 0; at < result.size(); at += kBatch) {
    const size_t count = std::min(kBatch, result.size() - at);
    for (size_t i = 0; i < count; ++i) sums[i] = weights[0] * operands[0][at + i];
    for (size_t operand = 1; operand < operands.size(); ++operand) {
      for (size_t i = 0; i < count; ++i) sums[i] += weights[operand] * operands[operand][at + i];
    }
    for (size_t i = 0; i < count; ++i) result[at + i] = static_cast<Real>(sums[i]);
  }
}

[[gnu::always_inline]] inline void apply_to_block(BlockOperation operation, std::span<float> block,
                                                  float factor) {
  if (operation == BlockOperation::kMultiply) {
    for (float& value : block) value *= factor;
  } else if (operation == BlockOperation::kDivide) {
    for (float& value : block) value /= factor;
  } else {
    for (float& value : block) value -= factor;
  }
}

}  // namespace

RESHARD_SIMD_CLONES void add_product(MatrixView<float> result, MatrixView<const float> left,
                                     MatrixView<const float> right, float scale) {
  int64_t row = 0;
  for (; row + 4 <= result.rows; row += 4) add_rows<4, 2>(result, left, right, scale, row);
  for (; row < result.rows; ++row) add_rows<1, 4>(result, left, right, scale, row);
}

RESHARD_SIMD_CLONES void weighted_sum(std::span<const float* const> operands,
                                      std::span<const double> weights, std::span<float> result) {
  sum_up(operands, weights, result);
}

void weighted_sum(std::span<const double* const> operands, std::span<const double> weights,
                  std::span<double> result) {
  sum_up(operands, weights, result);
}

RESHARD_SIMD_CLONES void apply_by_block(BlockOperation operation, std::span<float> values,
                                        const float* factors, int64_t width, int64_t skipped) {
  for (int64_t size = width - skipped; !values.empty(); size = width) {
    const size_t count = std::min<size_t>(size, values.size());
    apply_to_block(operation, values.first(count), *factors++);
    values = values.subspan(count);
  }
}

RESHARD_SIMD_CLONES void raise_to_largest(std::span<const float> values, int64_t width,
                                          float* largest) {
  // Without their signs, floats are ordered as their bits are.
  for (; !values.empty(); ++largest) {
    const size_t count = std::min<size_t>(width, values.size());
    auto bits = std::bit_cast<uint32_t>(*largest);
    for (const float value : values.first(count))
      bits = std::max(bits, std::bit_cast<uint32_t>(value) & small_floats::kMagnitude);
    *largest = std::bit_cast<float>(bits);
    values = values.subspan(count);
  }
}

void look_up(const uint8_t* codes, Packing packing, int64_t skipped, const float* table,
             std::span<float> result) {
  if (packing == Packing::kBytes) {
    for (float& value : result) value = table[codes[skipped++]];
    return;
  }
  const int first_shift = packing == Packing::kHighNibbleFirst ? 4 : 0;
  const int second_shift = 4 - first_shift;
  codes += skipped / 2;
  size_t at = 0;
  if (skipped % 2 != 0 && !result.empty()) result[at++] = table[*codes++ >> second_shift & 15];
  for (; at + 1 < result.size(); at += 2) {
    const uint8_t pair = *codes++;
    result[at] = table[pair >> first_shift & 15];
    result[at + 1] = table[pair >> second_shift & 15];
  }
  if (at < result.size()) result[at] = table[*codes >> first_shift & 15];
}

RESHARD_SIMD_CLONES void decode_mxfp4(const uint8_t* __restrict codes, int shift,
                                      const uint8_t* __restrict exponents,
                                      std::span<float> result) {
  using small_floats::select;
  constexpr uint32_t kHalf = 0x3F000000;
  for (size_t i = 0; i < result.size(); ++i) {
    const uint32_t code = uint32_t{codes[i]} >> shift;
    const uint32_t magnitude = code & 7;
    // Code 1 is a half, and codes 2 to 7 are normal numbers with one bit of mantissa.
    const uint32_t bits =
        select(magnitude < 2, select(magnitude == 0, 0, kHalf), kHalf + (magnitude << 22));
    result[i] = std::bit_cast<float>(bits | (code & 8) << 28) *
                std::bit_cast<float>(small_floats::E8M0::widen(exponents[i]));
  }
}

}  // namespace reshard
