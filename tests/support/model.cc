#include "support/model.h"

#include <array>

#include "kernels/crc.h"
#include "kernels/elementwise.h"
#include "support/fake_source.h"

namespace reshard {
namespace {

using enum DType;

Model make(Random& random, DType dtype, const Dims& shape, int depth);

DType random_float(Random& random) {
  return random.pick({kFloat64, kFloat32, kFloat16, kBFloat16, kFloat8E5M2});
}

/// Dense in some order of the axes, with gaps, repeats and overlaps here and there.
Dims random_strides(Random& random, const Dims& shape) {
  Dims strides = dense_strides(shape);
  if (random.one_in(3)) return strides;
  // One gap is too long to be read along with the elements.
  int64_t next = random.one_in(30) && numel_of(shape) < 20 ? 9000 : random.pick({1, 1, 1, 2});
  for (const size_t axis : random.order(shape.size())) {
    strides[axis] = random.one_in(8) ? random.between(0, 3) : next;
    next = (next * shape[axis]) + random.pick({0, 0, 1, 5});
  }
  return strides;
}

Model stored(Random& random, DType dtype, const Dims& shape) {
  const int64_t width = width_of(dtype);
  const Dims strides = random_strides(random, shape);
  const int64_t offset = random.between(0, 9);
  int64_t extent = random.between(1, 3);
  for (size_t axis = 0; axis < shape.size(); ++axis) extent += (shape[axis] - 1) * strides[axis];
  const std::string bytes = random.bytes(offset + (extent * width));

  FakeSource::Traits traits{.is_sequential = random.one_in(8)};
  if (random.one_in(2)) traits.crc = crc_of(bytes);
  return {Tensor::stored(fake_source(bytes, traits), dtype, shape, offset, strides),
          strided_elements(bytes.substr(offset), width, shape, 0, strides)};
}

Model from_pieces(Random& random, DType dtype, const Dims& shape, int depth) {
  const int64_t width = width_of(dtype);
  const Dims strides = dense_strides(shape, width);
  std::string bytes(numel_of(shape) * width, '\0');
  std::vector<Piece> pieces;
  for (const Box& box : random.partition(shape)) {
    const Model piece = make(random, dtype, box.shape, depth / 2);
    int64_t from = 0;
    for_each_index(box.shape, [&](const Dims& index) {
      piece.bytes.copy(&bytes[dot(box.origin, strides) + dot(index, strides)], width, from);
      from += width;
    });
    pieces.push_back({box.origin, piece.tensor});
  }
  return {Tensor::from_pieces(dtype, shape, pieces), bytes};
}

Model sliced(Random& random, DType dtype, const Dims& shape, int depth) {
  Box box = Box::whole(shape);
  Dims outer = shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    box.origin[axis] = random.pick({0, 0, 1, 2});
    outer[axis] += box.origin[axis] + random.pick({0, 0, 1});
  }
  const Model base = make(random, dtype, outer, depth);
  return {base.tensor.slice(box), elements_in(base, box)};
}

Model permuted(Random& random, DType dtype, const Dims& shape, int depth) {
  const std::vector<size_t> order = random.order(shape.size());
  Dims inner(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) inner[order[axis]] = shape[axis];
  Dims strides;
  for (const size_t axis : order) strides.push_back(dense_strides(inner)[axis]);
  const Model base = make(random, dtype, inner, depth);
  return {base.tensor.permute(order),
          strided_elements(base.bytes, width_of(dtype), shape, 0, strides)};
}

/// The kernels have their own reference. What matters here is which steps run, and in what order.
std::string mapped(const Model& base, Step::Kind kind, DType dtype) {
  const Step step{kind, base.tensor.dtype(), dtype};
  std::string bytes(base.tensor.numel() * width_of(dtype), '\0');
  for (int64_t i = 0; i < base.tensor.numel(); ++i) {
    apply(step, &base.bytes[i * width_of(step.from)], &bytes[i * width_of(dtype)], 1);
  }
  return bytes;
}

Model changed(Random& random, DType dtype, const Dims& shape, int depth) {
  if (is_floating(dtype) && (width_of(dtype) == 1 || !random.one_in(3))) {
    Model base = make(random, random_float(random), shape, depth);
    if (base.tensor.dtype() == dtype) return base;
    return {base.tensor.cast(dtype), mapped(base, Step::Kind::kCast, dtype)};
  }
  const Model base = make(random, dtype, shape, depth);
  if (dtype == kComplex128 && random.one_in(2)) {
    return {base.tensor.conjugated(), mapped(base, Step::Kind::kConjugate, dtype)};
  }
  return {base.tensor.negated(), mapped(base, Step::Kind::kNegate, dtype)};
}

/// Each byte of an element is mixed with the first byte of another operand's element.
Model computed(Random& random, DType dtype, const Dims& shape, int depth) {
  const Model left = make(random, dtype, shape, depth);
  const Model right = make(random, random_float(random), shape, depth / 2);
  const Kernel mix = [width = width_of(dtype), right_width = width_of(right.tensor.dtype())](
                         std::span<const char* const> operands, char* result, int64_t count) {
    for (int64_t i = 0; i < count * width; ++i)
      result[i] = static_cast<char>(operands[0][i] ^ operands[1][i / width * right_width]);
  };
  std::string bytes = left.bytes;
  mix(std::array{left.bytes.data(), right.bytes.data()}, bytes.data(), numel_of(shape));
  return {Tensor::computed(dtype, {left.tensor, right.tensor}, mix), bytes};
}

Model make(Random& random, DType dtype, const Dims& shape, int depth) {
  if (depth-- == 0) return stored(random, dtype, shape);
  switch (random.between(0, 6)) {
    case 4: return computed(random, dtype, shape, depth);
    case 0: return from_pieces(random, dtype, shape, depth);
    case 1: return sliced(random, dtype, shape, depth);
    case 2: return permuted(random, dtype, shape, depth);
    case 3: return changed(random, dtype, shape, depth);
    default: break;
  }
  const Model base = make(random, dtype, random.shape_of(numel_of(shape)), depth);
  return {base.tensor.reshape(shape), base.bytes};
}

}  // namespace

void for_each_index(const Dims& shape, const std::function<void(const Dims&)>& visit) {
  if (numel_of(shape) == 0) return;
  Dims index(shape.size(), 0);
  do {
    visit(index);
  } while (next_index(index, shape));
}

std::string strided_elements(std::string_view bytes, int64_t width, const Dims& shape,
                             int64_t first, const Dims& strides) {
  std::string elements;
  for_each_index(shape, [&](const Dims& index) {
    elements += bytes.substr((first + dot(index, strides)) * width, width);
  });
  return elements;
}

std::string elements_in(const Model& model, const Box& box) {
  const Dims strides = dense_strides(model.tensor.shape());
  return strided_elements(model.bytes, width_of(model.tensor.dtype()), box.shape,
                          dot(box.origin, strides), strides);
}

Model random_model(Random& random, int depth) {
  const DType dtype =
      random.one_in(3) ? random.pick({kInt8, kInt32, kComplex128}) : random_float(random);
  const Dims shape = random.shape();
  return make(random, dtype, shape, static_cast<int>(random.between(0, depth)));
}

}  // namespace reshard
