// Seeded choices. They avoid the standard distributions, which differ between libraries.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "core/box.h"

namespace reshard {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  /// Both ends are included.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(engine_() % (most - least + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (int64_t i = 1; i < std::ssize(items); ++i) std::swap(items[i], items[between(0, i)]);
  }

  std::string bytes(int64_t size);
  std::vector<size_t> order(size_t rank);
  /// Up to four axes, none of them empty.
  Dims shape();
  /// Any shape that has `numel` elements.
  Dims shape_of(int64_t numel);
  /// Not empty, unless `shape` is.
  Box box_in(const Dims& shape);
  /// Boxes that cover `shape` exactly once, in no order.
  std::vector<Box> partition(const Dims& shape);

 private:
  std::mt19937_64 engine_;
};

}  // namespace reshard
