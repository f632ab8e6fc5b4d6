// Lazy tensors that are arithmetic on others. Operands may have any floating type. Unless a
// function says otherwise, its result is in float32, and the caller rounds it.
#pragma once

#include "core/tensor.h"
#include "kernels/arithmetic.h"

namespace reshard {

/// The size of the blocks into which the last two axes of a tensor are cut. The last blocks on an
/// axis may be short.
struct BlockShape {
  int64_t rows = 1;
  int64_t columns = 1;

  /// The shape of a tensor that has one element for each block of a tensor of `shape`.
  Dims grid_for(Dims shape) const;
};

/// The tensor's values in float32. A result of arithmetic is taken from before it was rounded.
Tensor as_float32(const Tensor& tensor);
/// A float32 vector of these values.
Tensor float32_literal(std::span<const float> values);

/// `matrix + scale × (left @ right)`. All of `right` is in memory while the result is read.
Tensor plus_product(const Tensor& matrix, const Tensor& left, const Tensor& right, double scale);

/// The sum of the tensors, each times its weight. It is in float64 if any of them is.
Tensor weighted_sum(std::span<const Tensor> tensors, std::vector<double> weights);

/// Combines each element of `values` with the one of `factors` that belongs to its block.
Tensor by_blocks(BlockOperation operation, const Tensor& values, const Tensor& factors,
                 BlockShape block);

/// The Euclidean norms of a matrix's rows, or of its columns.
Tensor row_norms(const Tensor& matrix);
Tensor column_norms(const Tensor& matrix);

/// For each block of a matrix, the scale that maps `largest_code` to its largest magnitude. Reading
/// the scale of a block that is not finite throws `not_finite`.
Tensor block_scales(const Tensor& matrix, BlockShape block, float largest_code, Error not_finite);

/// The first `count` codes in the bytes of `packed`, each replaced by its entry of `table`.
Tensor looked_up(const Tensor& packed, Packing packing, int64_t count, const Tensor& table);

/// Decodes MXFP4 `blocks` of the shape [experts, rows, groups, 16], with an exponent for each
/// group. The result is transposed, to [experts, 32 × groups, rows].
Tensor decoded_mxfp4(const Tensor& blocks, const Tensor& exponents);

}  // namespace reshard
