#include "kernels/arithmetic.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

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

/// Does `add_product` for a panel of `kParts` parts side by side, in all rows.
template <int kParts, typename Part>
[[gnu::always_inline]] inline void add_panel(MatrixView<float> result, MatrixView<const float> left,
                                             const float* right, int64_t right_stride,
                                             float scale) {
  constexpr int kRows = 4;
  while (result.rows > 0) {
    const int64_t rows = result.rows >= kRows ? kRows : 1;
    if (rows == kRows) {
      add_tile<kRows, kParts, Part>(result.data, result.stride, left, right, right_stride, scale);
    } else {
      add_tile<1, kParts, Part>(result.data, result.stride, left, right, right_stride, scale);
    }
    result.rows -= rows;
    if (result.rows == 0) return;
    result.data += rows * result.stride;
    left.data += rows * left.stride;
  }
}

/// An element of 16 bits is a bfloat16.
template <typename Element>
[[gnu::always_inline]] inline double widened(Element element) {
  if constexpr (std::is_same_v<Element, uint16_t>) {
    return std::bit_cast<float>(small_floats::BFloat16<0>::widen(element));
  } else {
    return element;
  }
}

/// Takes one pass for up to four operands, so that most means never store a partial sum. `first` is
/// the first element, and `earlier` has the sums of any operands before these.
template <size_t kOperands, typename Element, typename Sum>
[[gnu::always_inline]] inline void add_operands(const Element* const* operands,
                                                const double* weights, size_t first,
                                                const double* __restrict earlier,
                                                Sum* __restrict sums, size_t count) {
  std::array<const Element*, kOperands> values{};
  std::array<double, kOperands> factors{};
  for (size_t k = 0; k < kOperands; ++k) {
    values[k] = operands[k] + first;
    factors[k] = weights[k];
  }
  for (size_t i = 0; i < count; ++i) {
    double sum = earlier[i];
#pragma GCC unroll 4
    for (size_t k = 0; k < kOperands; ++k) sum += factors[k] * widened(values[k][i]);
    sums[i] = static_cast<Sum>(sum);
  }
}

template <typename Element, typename Real>
[[gnu::always_inline]] inline void sum_up(std::span<const Element* const> operands,
                                          std::span<const double> weights, std::span<Real> result) {
  constexpr size_t kBatch = 512;
  alignas(64) std::array<std::array<double, kBatch>, 3> batches{};
  // Adding to -0 changes no number, not even the sign of a zero.
  batches[2].fill(-0.0);
  for (size_t at = 0; at < result.size(); at += kBatch) {
    const size_t count = std::min(kBatch, result.size() - at);
    const double* earlier = batches[2].data();
    size_t next = 0;
    for (; operands.size() - next > 4; next += 4) {
      double* sums = batches.at(next / 4 % 2).data();
      add_operands<4>(&operands[next], &weights[next], at, earlier, sums, count);
      earlier = sums;
    }
    switch (operands.size() - next) {
      case 1:
        add_operands<1>(&operands[next], &weights[next], at, earlier, &result[at], count);
        break;
      case 2:
        add_operands<2>(&operands[next], &weights[next], at, earlier, &result[at], count);
        break;
      case 3:
        add_operands<3>(&operands[next], &weights[next], at, earlier, &result[at], count);
        break;
      default: add_operands<4>(&operands[next], &weights[next], at, earlier, &result[at], count);
    }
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
  constexpr int kParts = 4;
  constexpr int64_t kPanel = kParts * kLanes;
  // The rows of `right` lie a power of two apart, and would push each other out of the cache.
  const bool packs = result.rows > 4;
  std::vector<float> packed(packs ? right.rows * kPanel : 0);
  int64_t at = 0;
  for (; at + kPanel <= result.columns; at += kPanel) {
    for (int64_t k = 0; packs && k < right.rows; ++k)
      std::memcpy(&packed[k * kPanel], right.data + (k * right.stride) + at,
                  sizeof(float) * kPanel);
    add_panel<kParts, Lanes>({result.data + at, result.rows, kPanel, result.stride}, left,
                             packs ? packed.data() : right.data + at, packs ? kPanel : right.stride,
                             scale);
  }
  for (; at < result.columns; ++at)
    add_panel<1, float>({result.data + at, result.rows, 1, result.stride}, left, right.data + at,
                        right.stride, scale);
}

RESHARD_SIMD_CLONES void weighted_sum(std::span<const float* const> operands,
                                      std::span<const double> weights, std::span<float> result) {
  sum_up(operands, weights, result);
}

RESHARD_SIMD_CLONES void weighted_sum(std::span<const uint16_t* const> operands,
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

RESHARD_SIMD_CLONES void decode_mxfp4(const uint32_t* __restrict codes, int shift,
                                      const uint8_t* __restrict exponents,
                                      std::span<float> result) {
  using small_floats::select;
  constexpr uint32_t kHalf = 0x3F000000;
  for (size_t i = 0; i < result.size(); ++i) {
    const uint32_t code = codes[4 * i] >> shift;
    const uint32_t magnitude = code & 7;
    // Code 1 is a half, and codes 2 to 7 are normal numbers with one bit of mantissa.
    const uint32_t bits =
        select(magnitude < 2, select(magnitude == 0, 0, kHalf), kHalf + (magnitude << 22));
    result[i] = std::bit_cast<float>(bits | (code & 8) << 28) *
                std::bit_cast<float>(small_floats::E8M0::widen(exponents[i]));
  }
}

}  // namespace reshard
