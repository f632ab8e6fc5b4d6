// Arithmetic on packed elements.
//
// Each result comes from one fixed sequence of IEEE operations, none of which is fused. So it has
// the same bits on any processor, and wherever a caller cuts its work into parts.
#pragma once

#include <cstdint>
#include <span>

namespace reshard {

/// Rows of a row-major matrix that may be part of a wider one.
template <typename Element>
struct MatrixView {
  Element* data;
  int64_t rows;
  int64_t columns;
  /// The number of elements from one row to the next.
  int64_t stride;
};

/// Adds `scale × (left @ right)` to `result`. The products of an element are summed in order.
void add_product(MatrixView<float> result, MatrixView<const float> left,
                 MatrixView<const float> right, float scale);

/// Sets each result to the sum of `weights[i] × operands[i]`, which is worked out in float64.
void weighted_sum(std::span<const float* const> operands, std::span<const double> weights,
                  std::span<float> result);
/// These operands are in bfloat16.
void weighted_sum(std::span<const uint16_t* const> operands, std::span<const double> weights,
                  std::span<float> result);
void weighted_sum(std::span<const double* const> operands, std::span<const double> weights,
                  std::span<double> result);

enum class BlockOperation : uint8_t { kMultiply, kDivide, kSubtract };

/// Combines each block of `width` values with the next of `factors`. The values start `skipped`
/// elements into the first block.
void apply_by_block(BlockOperation operation, std::span<float> values, const float* factors,
                    int64_t width, int64_t skipped);

/// Raises each of `largest` to the largest magnitude in its block of `width` values. NaN counts as
/// larger than infinity.
void raise_to_largest(std::span<const float> values, int64_t width, float* largest);

/// How codes lie in bytes.
enum class Packing : uint8_t { kBytes, kLowNibbleFirst, kHighNibbleFirst };

/// Sets each result to the entry of `table` that a code names. The first `skipped` codes are passed
/// over. The table has 256 entries for bytes, and 16 for nibbles.
void look_up(const uint8_t* codes, Packing packing, int64_t skipped, const float* table,
             std::span<float> result);

/// Decodes one E2M1 value from every fourth word, `shift` bits up, and scales it by its E8M0
/// exponent.
void decode_mxfp4(const uint32_t* codes, int shift, const uint8_t* exponents,
                  std::span<float> result);

}  // namespace reshard
