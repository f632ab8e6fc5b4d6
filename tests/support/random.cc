#include "support/random.h"

#include <cstring>
#include <numeric>

namespace reshard {

std::string Random::bytes(int64_t size) {
  std::string bytes(round_up(size, sizeof(uint64_t)), '\0');
  for (int64_t at = 0; at < size; at += sizeof(uint64_t)) {
    const uint64_t bits = engine_();
    std::memcpy(&bytes[at], &bits, sizeof bits);
  }
  bytes.resize(size);
  return bytes;
}

std::vector<size_t> Random::order(size_t rank) {
  std::vector<size_t> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  shuffle(axes);
  return axes;
}

Dims Random::shape() {
  Dims sizes(pick({0, 1, 2, 2, 2, 3, 3, 4}));
  for (int64_t& size : sizes) size = between(1, sizes.size() > 2 ? 5 : 12);
  return sizes;
}

Dims Random::shape_of(int64_t numel) {
  Dims sizes(between(numel == 1 ? 0 : 1, 4), 1);
  for (int64_t factor = 2; numel > 1; ++factor) {
    for (; numel % factor == 0; numel /= factor) sizes[between(0, std::ssize(sizes) - 1)] *= factor;
  }
  return sizes;
}

Box Random::box_in(const Dims& shape) {
  Box box = Box::whole(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 || one_in(2)) continue;
    box.shape[axis] = between(1, shape[axis]);
    box.origin[axis] = between(0, shape[axis] - box.shape[axis]);
  }
  return box;
}

std::vector<Box> Random::partition(const Dims& shape) {
  std::vector<Box> boxes{Box::whole(shape)};
  for (int64_t cuts = shape.empty() ? 0 : between(1, 8); cuts > 0; --cuts) {
    Box& front = boxes[between(0, std::ssize(boxes) - 1)];
    const size_t axis = between(0, std::ssize(shape) - 1);
    if (front.shape[axis] < 2) continue;
    Box back = front;
    front.shape[axis] = between(1, front.shape[axis] - 1);
    back.origin[axis] += front.shape[axis];
    back.shape[axis] -= front.shape[axis];
    boxes.push_back(back);
  }
  shuffle(boxes);
  return boxes;
}

}  // namespace reshard
