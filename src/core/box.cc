#include "core/box.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace reshard {

int64_t checked_add(int64_t left, int64_t right) {
  int64_t sum = 0;
  if (__builtin_add_overflow(left, right, &sum)) throw Malformed("a size does not fit in 64 bits");
  return sum;
}

int64_t checked_multiply(int64_t left, int64_t right) {
  int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product)) {
    throw Malformed("a size does not fit in 64 bits");
  }
  return product;
}

int64_t checked_numel(const Dims& shape) {
  if (shape.size() > kMaxRank) {
    throw Malformed("a shape has {} dimensions, and the limit is {}", shape.size(), kMaxRank);
  }
  // Zeros are left out, so that the strides of an empty tensor cannot overflow either.
  constexpr int64_t kWidestElement = 16;
  int64_t extent_bytes = kWidestElement;
  for (const int64_t size : shape) {
    if (size < 0) throw Malformed("the shape {} has a negative size", to_string(shape));
    extent_bytes = checked_multiply(extent_bytes, std::max<int64_t>(size, 1));
  }
  return numel_of(shape);
}

int64_t numel_of(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int64_t dot(std::span<const int64_t> index, std::span<const int64_t> strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
}

Dims dense_strides(std::span<const int64_t> shape, int64_t unit) {
  Dims strides(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = unit;
    if (axis > 0) unit *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

bool next_index(std::span<int64_t> index, std::span<const int64_t> shape) {
  for (size_t axis = index.size(); axis-- > 0;) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

std::string to_string(const Dims& dims) {
  std::string text;
  for (const int64_t size : dims) text += formatted("{}{}", text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

bool Box::is_empty() const { return std::ranges::find(shape, 0) != shape.end(); }

bool Box::fits_in(const Dims& outer) const {
  if (origin.size() != outer.size() || shape.size() != outer.size()) return false;
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (origin[axis] < 0 || shape[axis] < 0 || origin[axis] > outer[axis] ||
        shape[axis] > outer[axis] - origin[axis]) {
      return false;
    }
  }
  return true;
}

Box Box::chunk(size_t axis, int64_t parts, int64_t index) const {
  const int64_t share = divide_up(shape[axis], parts);
  const int64_t begin = std::min(share * index, shape[axis]);
  Box part = *this;
  part.origin[axis] += begin;
  part.shape[axis] = std::min(share, shape[axis] - begin);
  return part;
}

std::string to_string(const Box& box) {
  std::string text;
  for (size_t axis = 0; axis < box.rank(); ++axis) {
    text += formatted("{}{}:{}", axis == 0 ? "" : ", ", box.origin[axis], box.end(axis));
  }
  return "[" + text + "]";
}

std::vector<Box> boxes_of_range(std::span<const int64_t> shape, int64_t begin, int64_t end) {
  if (shape.empty()) return std::vector<Box>(begin < end ? 1 : 0);
  const Dims strides = dense_strides(shape);
  std::vector<Box> boxes;
  while (begin < end) {
    // The outermost axis on which a whole step starts here and still fits.
    size_t outer = 0;
    while (begin % strides[outer] != 0 || end - begin < strides[outer]) ++outer;
    Box box{Dims(shape.size(), 0), Dims(shape.begin(), shape.end())};
    for (size_t axis = 0; axis <= outer; ++axis) {
      box.origin[axis] = begin / strides[axis] % shape[axis];
      box.shape[axis] = 1;
    }
    box.shape[outer] = std::min((end - begin) / strides[outer], shape[outer] - box.origin[outer]);
    begin += box.shape[outer] * strides[outer];
    boxes.push_back(std::move(box));
  }
  return boxes;
}

}  // namespace reshard
