#include "transforms/arithmetic/formulas.h"

#include <cfloat>
#include <cmath>

#include "core/computation.h"

namespace reshard {
namespace {

/// A part of one row of a matrix, and the place for its results.
struct RowPart {
  int64_t row;
  int64_t column;
  std::span<float> values;
};

/// Cuts the elements `begin` to `end` of a matrix at the ends of its rows.
template <typename Visit>
void for_each_row(int64_t columns, int64_t begin, int64_t end, void* result, const Visit& visit) {
  for (int64_t at = begin; at < end;) {
    const int64_t count = std::min(columns - (at % columns), end - at);
    visit(RowPart{at / columns, at % columns,
                  std::span(static_cast<float*>(result) + (at - begin), count)});
    at += count;
  }
}

/// Calls `visit(row, values)` for some rows of the first operand, reading a window at a time.
template <typename Visit>
void read_rows(Operands& from, int64_t columns, int64_t first, int64_t end, const Visit& visit) {
  const int64_t at_once = std::max<int64_t>(1, kWindowBytes / 4 / std::max<int64_t>(1, columns));
  for (; first < end; first += at_once) {
    const int64_t count = std::min(at_once, end - first);
    const auto* values = from.read<float>(0, first * columns, (first + count) * columns);
    for (int64_t i = 0; i < count; ++i)
      visit(first + i, std::span(values + (i * columns), columns));
  }
}

void require_shape(const Tensor& tensor, const Dims& shape) {
  if (tensor.shape() != shape)
    throw Malformed("expected the shape {}, found {}", to_string(shape), tensor.describe());
}

/// `Element` is the type of the operands, and `Real` that of the result.
template <typename Element, typename Real>
Tensor sum_in(DType dtype, std::vector<Tensor> tensors, std::vector<double> weights) {
  const auto kernel = [weights = std::move(weights)](std::span<const char* const> operands,
                                                     void* result, int64_t count) {
    const auto typed =
        mapped(operands, [](const void* one) { return static_cast<const Element*>(one); });
    weighted_sum(typed, weights, std::span(static_cast<Real*>(result), count));
  };
  return Tensor::computed(dtype, std::move(tensors), kernel);
}

}  // namespace

Dims BlockShape::grid_for(Dims shape) const {
  shape.back() = divide_up(shape.back(), columns);
  shape.at(shape.size() - 2) = divide_up(shape.at(shape.size() - 2), rows);
  return shape;
}

Tensor as_float32(const Tensor& tensor) { return tensor.unrounded().cast(DType::kFloat32); }

Tensor float32_literal(std::span<const float> values) {
  const void* bytes = values.data();
  return Tensor::literal(DType::kFloat32, {std::ssize(values)},
                         std::string(static_cast<const char*>(bytes), values.size_bytes()));
}

Tensor plus_product(const Tensor& matrix, const Tensor& left, const Tensor& right, double scale) {
  const Dims& shape = matrix.shape();
  const int64_t columns = shape.at(1);
  const int64_t rank = right.shape().at(0);
  require_shape(left, {shape[0], rank});
  require_shape(right, {rank, columns});
  const auto formula = [=](Operands& from, int64_t begin, int64_t end, void* result) {
    from.read_into(0, begin, end, result);
    const int64_t first_row = begin / columns;
    const auto* lefts = from.read<float>(1, first_row * rank, divide_up(end, columns) * rank);
    const auto* rights = from.cached<float>(2, 0, rank * columns);
    auto* values = static_cast<float*>(result);
    for (const Box& box : boxes_of_range(shape, begin, end)) {
      add_product({values, box.shape[0], box.shape[1], columns},
                  {lefts + ((box.origin[0] - first_row) * rank), box.shape[0], rank, rank},
                  {rights + box.origin[1], rank, box.shape[1], columns}, static_cast<float>(scale));
      values += box.numel();
    }
  };
  return Tensor::computed(DType::kFloat32, shape,
                          {as_float32(matrix), as_float32(left), as_float32(right)}, formula,
                          /*cached_bytes=*/4 * rank * columns);
}

Tensor weighted_sum(std::span<const Tensor> tensors, std::vector<double> weights) {
  using enum DType;
  const auto exact = mapped(tensors, &Tensor::unrounded);
  const auto all_in = [&](DType dtype) {
    return mapped(exact, [&](const Tensor& one) { return one.cast(dtype); });
  };
  if (std::ranges::count(exact, kFloat64, &Tensor::dtype) > 0)
    return sum_in<double, double>(kFloat64, all_in(kFloat64), std::move(weights));
  // The usual type needs no pass of its own to widen it.
  if (std::ranges::count(exact, kBFloat16, &Tensor::dtype) == std::ssize(exact))
    return sum_in<uint16_t, float>(kFloat32, exact, std::move(weights));
  return sum_in<float, float>(kFloat32, all_in(kFloat32), std::move(weights));
}

Tensor by_blocks(BlockOperation operation, const Tensor& values, const Tensor& factors,
                 BlockShape block) {
  const Dims grid = block.grid_for(values.shape());
  require_shape(factors, grid);
  const int64_t rows = values.shape()[values.rank() - 2];
  const int64_t columns = values.shape().back();
  const int64_t grid_rows = grid[grid.size() - 2];
  const int64_t grid_columns = grid.back();
  // A band is a row of blocks. This gives the place of the first factor of a row's band.
  const auto band_of = [=](int64_t row) {
    return ((row / rows * grid_rows) + (row % rows / block.rows)) * grid_columns;
  };
  // The factors of a large band serve many windows, and may themselves be costly to compute.
  const bool caches = block.rows > 1 && block.rows * columns * 4 >= kEfficientReadBytes;

  const auto formula = [=](Operands& from, int64_t begin, int64_t end, void* result) {
    from.read_into(0, begin, end, result);
    const int64_t first_row = begin / columns;
    const int64_t last_row = (end - 1) / columns;
    int64_t first = band_of(first_row);
    int64_t last = band_of(last_row) + grid_columns - 1;
    if (first_row == last_row) {
      last = first + ((end - 1) % columns / block.columns);
      first += begin % columns / block.columns;
    }
    const float* known = caches ? nullptr : from.read<float>(1, first, last + 1);
    if (caches) first = -1;
    for_each_row(columns, begin, end, result, [&](const RowPart& part) {
      const int64_t band = band_of(part.row);
      if (caches && std::exchange(first, band) != band)
        known = from.cached<float>(1, band, band + grid_columns);
      apply_by_block(operation, part.values, known + (band + (part.column / block.columns) - first),
                     block.columns, part.column % block.columns);
    });
  };
  return Tensor::computed(DType::kFloat32, values.shape(),
                          {as_float32(values), as_float32(factors)}, formula);
}

Tensor row_norms(const Tensor& matrix) {
  const int64_t columns = matrix.shape().at(1);
  const auto formula = [=](Operands& from, int64_t begin, int64_t end, void* result) {
    read_rows(from, columns, begin, end, [&](int64_t row, std::span<const float> values) {
      double sum = 0;
      for (const double value : values) sum += value * value;
      static_cast<float*>(result)[row - begin] = static_cast<float>(std::sqrt(sum));
    });
  };
  return Tensor::computed(DType::kFloat32, {matrix.shape()[0]}, {as_float32(matrix)}, formula);
}

Tensor column_norms(const Tensor& matrix) {
  const int64_t rows = matrix.shape().at(0);
  const int64_t columns = matrix.shape().at(1);
  const auto formula = [=](Operands& from, int64_t begin, int64_t end, void* result) {
    std::vector<double> sums(end - begin);
    read_rows(from, columns, 0, rows, [&](int64_t /*row*/, std::span<const float> values) {
      for (int64_t i = begin; i < end; ++i) sums[i - begin] += double{values[i]} * values[i];
    });
    std::ranges::transform(sums, static_cast<float*>(result),
                           [](double sum) { return static_cast<float>(std::sqrt(sum)); });
  };
  return Tensor::computed(DType::kFloat32, {columns}, {as_float32(matrix)}, formula);
}

Tensor block_scales(const Tensor& matrix, BlockShape block, float largest_code, Error not_finite) {
  const int64_t rows = matrix.shape().at(0);
  const int64_t columns = matrix.shape().at(1);
  const Dims grid = block.grid_for(matrix.shape());
  const auto scale_for = [largest_code, error = std::move(not_finite)](float largest) {
    if (!std::isfinite(largest)) throw Error(error);
    return largest == 0 ? 1 : std::max(largest / largest_code, FLT_MIN);
  };
  const auto formula = [=](Operands& from, int64_t begin, int64_t end, void* result) {
    for_each_row(grid[1], begin, end, result, [&](const RowPart& band) {
      std::vector<float> largest(grid[1]);
      read_rows(from, columns, band.row * block.rows, std::min(rows, (band.row + 1) * block.rows),
                [&](int64_t /*row*/, std::span<const float> values) {
                  raise_to_largest(values, block.columns, largest.data());
                });
      std::ranges::transform(std::span(largest).subspan(band.column, band.values.size()),
                             band.values.begin(), std::cref(scale_for));
    });
  };
  return Tensor::computed(DType::kFloat32, grid, {as_float32(matrix)}, formula);
}

Tensor looked_up(const Tensor& packed, Packing packing, int64_t count, const Tensor& table) {
  const int64_t entries = packing == Packing::kBytes ? 256 : 16;
  const int64_t per_element = width_of(packed.dtype()) * (packing == Packing::kBytes ? 1 : 2);
  require_shape(table, {entries});
  if (packed.numel() != divide_up(count, per_element))
    throw Malformed("{} cannot hold just {} codes", packed.describe(), count);
  const auto formula = [=](Operands& from, int64_t begin, int64_t end, void* result) {
    look_up(from.read<uint8_t>(0, begin / per_element, divide_up(end, per_element)), packing,
            begin % per_element, from.cached<float>(1, 0, entries),
            std::span(static_cast<float*>(result), end - begin));
  };
  return Tensor::computed(DType::kFloat32, {count}, {packed, as_float32(table)}, formula);
}

Tensor decoded_mxfp4(const Tensor& blocks, const Tensor& exponents) {
  constexpr int64_t kGroupBytes = 16;
  const int64_t experts = blocks.shape().at(0);
  const int64_t width = blocks.shape().at(1);
  const int64_t groups = blocks.shape().at(2);
  require_shape(blocks, {experts, width, groups, kGroupBytes});
  require_shape(exponents, {experts, width, groups});
  const int64_t height = 2 * kGroupBytes * groups;
  // Each row of the result is a column of the files. So an expert's codes are transposed at once,
  // a group at a time. A group is four words of eight codes.
  const auto formula = [=](Operands& from, int64_t begin, int64_t end, void* result) {
    int64_t expert = -1;
    const uint32_t* codes = nullptr;
    const uint8_t* scales = nullptr;
    for_each_row(width, begin, end, result, [&](const RowPart& part) {
      if (std::exchange(expert, part.row / height) != part.row / height) {
        const int64_t size = groups * width;
        codes = from.cached<uint32_t>(0, expert * size * kGroupBytes,
                                      (expert + 1) * size * kGroupBytes);
        scales = from.cached<uint8_t>(1, expert * size, (expert + 1) * size);
      }
      const int64_t row = part.row % height;
      const int64_t place = (row / 32 * width) + part.column;
      decode_mxfp4(codes + (4 * place) + (row % 32 / 8), static_cast<int>(row % 8 * 4),
                   scales + place, part.values);
    });
  };
  return Tensor::computed(DType::kFloat32, {experts, height, width},
                          {blocks.permute({0, 2, 1, 3}), exponents.permute({0, 2, 1})}, formula,
                          /*cached_bytes=*/groups * width * (kGroupBytes + 1));
}

}  // namespace reshard
