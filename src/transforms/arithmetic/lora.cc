#include "transforms/arithmetic/lora.h"

#include <map>

#include "transforms/arithmetic/formulas.h"

namespace reshard {
namespace {

/// A convolution's kernel counts among its inputs.
Tensor as_matrix(const Tensor& tensor) {
  return tensor.reshape({tensor.shape()[0], numel_of(std::span(tensor.shape()).subspan(1))});
}

Tensor plus_factors(const Tensor& matrix, const Tensor& a, const Tensor& b, Orientation orientation,
                    double scale) {
  return orientation == Orientation::kOutputsFirst
             ? plus_product(matrix, b, a, scale)
             : plus_product(matrix, a.permute({1, 0}), b.permute({1, 0}), scale);
}

/// DoRA keeps only the direction of each output's weights, and gives it a trained length.
Tensor with_lengths(const Tensor& matrix, const Tensor& lengths, Orientation orientation) {
  const bool are_rows = orientation == Orientation::kOutputsFirst;
  const Tensor norms = are_rows ? row_norms(matrix) : column_norms(matrix);
  const Dims grid = are_rows ? Dims{norms.numel(), 1} : Dims{1, norms.numel()};
  const Tensor factors = by_blocks(BlockOperation::kDivide, as_float32(lengths).reshape(grid),
                                   norms.reshape(grid), {1, 1});
  return by_blocks(BlockOperation::kMultiply, matrix, factors,
                   are_rows ? BlockShape{1, matrix.shape()[1]} : BlockShape{matrix.shape()[0], 1});
}

}  // namespace

std::vector<Orientation> orientations_for(const LoraFactors& factors, const Dims& shape,
                                          bool is_stack) {
  const Tensor& a = factors.a.value();
  const Tensor& b = factors.b.value();
  const size_t rank = is_stack ? 2 : shape.size();
  if (rank < 2 || a.rank() != rank || b.rank() != rank || numel_of(shape) == 0 || a.numel() == 0 ||
      b.numel() != b.shape()[0] * a.shape()[0] || b.shape()[1] != a.shape()[0] ||
      (is_stack && a.shape()[0] % shape[0] != 0))
    return {};
  Dims product = a.shape();
  product[0] = b.shape()[0];
  const Dims matrix(shape.begin() + (is_stack ? 1 : 0), shape.end());
  std::vector<Orientation> fitting;
  if (matrix == product && !factors.is_of_embedding) fitting.push_back(Orientation::kOutputsFirst);
  if (matrix == Dims{product[1], product[0]}) fitting.push_back(Orientation::kInputsFirst);
  return fitting;
}

Tensor with_lora(const Tensor& weight, const LoraFactors& factors, Orientation orientation,
                 double scale) {
  Tensor merged = plus_factors(as_matrix(as_float32(weight)), as_matrix(factors.a.value()),
                               as_matrix(factors.b.value()), orientation, scale);
  if (factors.magnitude) merged = with_lengths(merged, *factors.magnitude, orientation);
  return merged.reshape(weight.shape());
}

Tensor stack_with_lora(const Tensor& stack, const LoraFactors& factors, Orientation orientation,
                       double scale) {
  const Dims& shape = stack.shape();
  const int64_t rank = factors.a.value().shape()[0] / shape[0];
  std::vector<Tensor> experts;
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    // An expert's rows of A lie together, while its columns of B are dealt out in turn.
    const Tensor a = factors.a.value().narrow(0, expert * rank, rank);
    const Tensor b = factors.b.value().stepped(1, expert, rank, shape[0]);
    const Tensor matrix = as_float32(stack).narrow(0, expert, 1).reshape({shape[1], shape[2]});
    experts.push_back(
        plus_factors(matrix, a, b, orientation, scale).reshape({1, shape[1], shape[2]}));
  }
  return Tensor::concatenate(experts, 0);
}

Tensor with_tokens(const Tensor& embedding, const Dims& tokens, const Tensor& rows) {
  if (embedding.rank() != 2 || rows.shape() != Dims{std::ssize(tokens), embedding.shape()[1]}) {
    throw Malformed("{} is not {} tokens of {}", rows.describe(), tokens.size(),
                    embedding.describe());
  }
  const int64_t count = embedding.shape()[0];
  std::map<int64_t, int64_t> row_of_token;
  for (const int64_t token : tokens) {
    if (token < 0 || token >= count || !row_of_token.emplace(token, row_of_token.size()).second)
      throw Malformed("token {} is listed twice, or is not among the {} tokens", token, count);
  }
  const Tensor old = as_float32(embedding);
  std::vector<Tensor> parts;
  int64_t next = 0;
  for (const auto& [token, row] : row_of_token) {
    parts.push_back(old.narrow(0, next, token - next));
    parts.push_back(as_float32(rows).narrow(0, row, 1));
    next = token + 1;
  }
  parts.push_back(old.narrow(0, next, count - next));
  return Tensor::concatenate(parts, 0);
}

}  // namespace reshard
