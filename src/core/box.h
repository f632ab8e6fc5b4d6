// Shapes, boxes within them, and the index arithmetic on both.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace reshard {

/// A shape, an index or strides.
using Dims = std::vector<int64_t>;

/// PyTorch's own limit.
inline constexpr size_t kMaxRank = 64;
/// More processes than any run has, so that a wrong number cannot exhaust memory.
inline constexpr int64_t kMaxWorldSize = int64_t{1} << 20;

/// Arithmetic on numbers from a file. These throw Malformed rather than wrap.
int64_t checked_add(int64_t left, int64_t right);
int64_t checked_multiply(int64_t left, int64_t right);
/// Counts the elements of a shape from a file. Also refuses negative sizes and ranks over kMaxRank.
int64_t checked_numel(const Dims& shape);

constexpr int64_t divide_up(int64_t amount, int64_t divisor) {
  return (amount / divisor) + (amount % divisor != 0 ? 1 : 0);
}
constexpr int64_t round_up(int64_t amount, int64_t multiple) {
  return divide_up(amount, multiple) * multiple;
}

int64_t numel_of(std::span<const int64_t> shape);
int64_t dot(std::span<const int64_t> index, std::span<const int64_t> strides);

/// Row-major strides, where the last axis advances by `unit`.
Dims dense_strides(std::span<const int64_t> shape, int64_t unit = 1);

/// Steps `index` to the next position in row-major order. False once it has wrapped to zero.
bool next_index(std::span<int64_t> index, std::span<const int64_t> shape);

/// Formats dims as "[2, 3]".
std::string to_string(const Dims& dims);

/// A rectangular part of a tensor: the index of its first element, and its size on each axis.
struct Box {
  Dims origin;
  Dims shape;

  static Box whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

  size_t rank() const { return shape.size(); }
  int64_t end(size_t axis) const { return origin[axis] + shape[axis]; }
  int64_t numel() const { return numel_of(shape); }
  bool is_empty() const;
  /// Whether the box lies within the shape `outer`. No numbers can make this check overflow.
  bool fits_in(const Dims& outer) const;
  /// Part `index` of `parts` along `axis`, as torch.chunk cuts: the last parts may be empty.
  Box chunk(size_t axis, int64_t parts, int64_t index) const;

  auto operator<=>(const Box&) const = default;
};

/// Formats a box as "[0:2, 4:8]".
std::string to_string(const Box& box);

/// The elements from `begin` to `end` in row-major order, as at most 2 × rank − 1 boxes. Each box
/// is contiguous in that order, and follows the one before it.
std::vector<Box> boxes_of_range(std::span<const int64_t> shape, int64_t begin, int64_t end);

}  // namespace reshard
