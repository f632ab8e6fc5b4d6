// A tensor beside the elements that it should have, worked out one at a time.
#pragma once

#include <string>

#include "core/tensor.h"
#include "support/random.h"

namespace reshard {

struct Model {
  Tensor tensor;
  /// In row-major order.
  std::string bytes;
};

void for_each_index(const Dims& shape, const std::function<void(const Dims&)>& visit);

/// The elements of `shape` that lie at `first + dot(index, strides)` among those of `bytes`.
std::string strided_elements(std::string_view bytes, int64_t width, const Dims& shape,
                             int64_t first, const Dims& strides);

std::string elements_in(const Model& model, const Box& box);

/// A chain of up to `depth` recipes over sources with random strides, sums and access.
Model random_model(Random& random, int depth);

}  // namespace reshard
