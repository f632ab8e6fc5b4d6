#include "kernels/elementwise.h"

#include <array>
#include <cmath>
#include <cstring>

#include "kernels/simd.h"
#include "kernels/small_floats.h"

namespace reshard {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

namespace sf = small_floats;

template <typename T>
[[gnu::always_inline]] inline T load(const char* elements, int64_t index) {
  T value;
  std::memcpy(&value, elements + (index * sizeof(T)), sizeof(T));
  return value;
}

template <typename T>
[[gnu::always_inline]] inline void store(char* elements, int64_t index, T value) {
  std::memcpy(elements + (index * sizeof(T)), &value, sizeof(T));
}

template <typename Type>
[[gnu::always_inline]] inline uint32_t widen_all(const char* __restrict from, char* __restrict to,
                                                 int64_t count) {
  for (int64_t i = 0; i < count; ++i) store(to, i, Type::widen(load<typename Type::Code>(from, i)));
  return 0;
}

template <typename Type>
[[gnu::always_inline]] inline uint32_t narrow_all(const char* __restrict from, char* __restrict to,
                                                  int64_t count) {
  uint32_t overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    const sf::Narrowed result = Type::narrow(load<uint32_t>(from, i));
    store(to, i, static_cast<Type::Code>(result.code));
    overflows += result.overflowed;
  }
  return overflows;
}

RESHARD_SIMD_CLONES uint32_t to_float32(DType dtype, const char* from, char* to, int64_t count) {
  switch (dtype) {
    case DType::kBFloat16: return widen_all<sf::BFloat16<0>>(from, to, count);
    case DType::kFloat16: return widen_all<sf::Float16>(from, to, count);
    case DType::kFloat8E4M3: return widen_all<sf::E4M3>(from, to, count);
    case DType::kFloat8E5M2: return widen_all<sf::E5M2>(from, to, count);
    case DType::kFloat8E4M3Fnuz: return widen_all<sf::E4M3Fnuz>(from, to, count);
    case DType::kFloat8E5M2Fnuz: return widen_all<sf::E5M2Fnuz>(from, to, count);
    case DType::kFloat8E8M0: return widen_all<sf::E8M0>(from, to, count);
    default: break;
  }
  uint32_t overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto wide = load<double>(from, i);
    const auto narrow = static_cast<float>(wide);
    store(to, i, narrow);
    overflows += std::isfinite(wide) && std::isinf(narrow) ? 1 : 0;
  }
  return overflows;
}

RESHARD_SIMD_CLONES uint32_t from_float32(const Step& step, const char* from, char* to,
                                          int64_t count) {
  switch (step.to) {
    case DType::kBFloat16:
      return step.from == DType::kFloat32 ? narrow_all<sf::BFloat16<0xFFFF>>(from, to, count)
                                          : narrow_all<sf::BFloat16<0x7FC0>>(from, to, count);
    case DType::kFloat16: return narrow_all<sf::Float16>(from, to, count);
    case DType::kFloat8E4M3: return narrow_all<sf::E4M3>(from, to, count);
    case DType::kFloat8E5M2: return narrow_all<sf::E5M2>(from, to, count);
    case DType::kFloat8E4M3Fnuz: return narrow_all<sf::E4M3Fnuz>(from, to, count);
    case DType::kFloat8E5M2Fnuz: return narrow_all<sf::E5M2Fnuz>(from, to, count);
    case DType::kFloat8E8M0: return narrow_all<sf::E8M0>(from, to, count);
    default: break;
  }
  for (int64_t i = 0; i < count; ++i) store(to, i, static_cast<double>(load<float>(from, i)));
  return 0;
}

/// PyTorch goes through float32 too, so float64 is rounded twice on its way to a narrow type.
int64_t cast(const Step& step, const char* from, char* to, int64_t count) {
  if (step.from == DType::kFloat32) return from_float32(step, from, to, count);
  if (step.to == DType::kFloat32) return to_float32(step.from, from, to, count);
  alignas(64) std::array<char, kElementwiseBatch * sizeof(float)> floats;
  const int64_t overflows = to_float32(step.from, from, floats.data(), count);
  return overflows + from_float32(step, floats.data(), to, count);
}

/// Flips the top bit of every `stride` bytes, which is where a little-endian float has its sign.
void flip_signs(char* elements, int64_t size_bytes, int64_t stride) {
  for (int64_t at = stride - 1; at < size_bytes; at += stride) elements[at] ^= '\x80';
}

void negate_integers(char* elements, int64_t size_bytes, int64_t width) {
  for (int64_t at = 0; at < size_bytes; at += width) {
    uint64_t value = 0;
    std::memcpy(&value, elements + at, width);
    value = -value;
    std::memcpy(elements + at, &value, width);
  }
}

}  // namespace

int64_t apply(const Step& step, const char* from, char* to, int64_t count) {
  if (step.kind == Step::Kind::kCast) return cast(step, from, to, count);
  const DTypeInfo& info = info_of(step.from);
  const int64_t size_bytes = count * info.width_bytes;
  std::memcpy(to, from, size_bytes);
  if (info.arithmetic == Arithmetic::kInteger) {
    negate_integers(to, size_bytes, info.width_bytes);
  } else if (info.arithmetic == Arithmetic::kComplex && step.kind == Step::Kind::kNegate) {
    flip_signs(to, size_bytes, info.width_bytes / 2);
  } else {
    flip_signs(to, size_bytes, info.width_bytes);
  }
  return 0;
}

}  // namespace reshard
