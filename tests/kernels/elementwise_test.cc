#include "kernels/elementwise.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "support/random.h"

namespace reshard {
namespace {

using enum DType;

/// A narrow type as its specification gives it. It shares no trick with the kernels.
struct Format {
  DType dtype;
  int mantissa_bits;
  int bias;
  uint32_t largest;
  /// Infinity, the largest value or NaN.
  uint32_t on_overflow;

  uint32_t sign() const { return 1U << ((8 * width_of(dtype)) - 1); }
  bool has_minus_zero() const { return on_overflow != sign(); }

  /// The code after the largest gets the value that it would have if the type went on.
  double magnitude(uint32_t code) const {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const uint32_t one = 1U << mantissa_bits;
    return std::ldexp((code % one) + (exponent > 0 ? one : 0),
                      std::max(exponent, 1) - bias - mantissa_bits);
  }

  double decode(uint32_t code) const {
    if (code == sign() && !has_minus_zero()) return NAN;
    const uint32_t rest = code % sign();
    if (rest > largest && rest != on_overflow) return NAN;
    return (code >= sign() ? -1 : 1) * (rest > largest ? INFINITY : magnitude(rest));
  }

  /// The nearest code, or the even one of two. Above `largest` if it overflows.
  uint32_t nearest(double value) const {
    uint32_t below = 0;
    for (uint32_t bit = sign() / 2; bit > 0; bit /= 2) {
      if (below + bit <= largest && magnitude(below + bit) <= value) below += bit;
    }
    const double middle = (magnitude(below) + magnitude(below + 1)) / 2;
    return below + (value > middle || (value == middle && below % 2 == 1) ? 1 : 0);
  }

  double round(float value) const {
    if (std::isnan(value)) return NAN;
    const uint32_t code = nearest(std::abs(value));
    if (code == 0 && !has_minus_zero()) return 0;
    return decode((code > largest ? on_overflow : code) | (std::signbit(value) ? sign() : 0));
  }
  bool overflows(float value) const {
    return std::isfinite(value) && nearest(std::abs(value)) > largest;
  }
};

constexpr Format kBrainFloat{kBFloat16, 7, 127, 0x7F7F, 0x7F80};
constexpr Format kHalf{kFloat16, 10, 15, 0x7BFF, 0x7C00};
constexpr std::array kFormats{kBrainFloat,
                              kHalf,
                              Format{kFloat8E5M2, 2, 15, 0x7B, 0x7C},
                              Format{kFloat8E4M3, 3, 7, 0x7E, 0x7E},
                              Format{kFloat8E5M2Fnuz, 2, 16, 0x7F, 0x80},
                              Format{kFloat8E4M3Fnuz, 3, 8, 0x7F, 0x80}};

/// The bits of one element each.
using Codes = std::vector<uint64_t>;

/// Applies a step in batches of random lengths at random addresses. The buffers fit exactly, so
/// that a sanitizer sees a loop that runs over.
Codes applied(const Step& step, const Codes& codes, int64_t* overflows = nullptr) {
  const int64_t from_width = width_of(step.from);
  const int64_t to_width = width_of(step.to);
  Random random(codes.size());
  Codes results(codes.size());
  for (int64_t done = 0, count = 0; done < std::ssize(codes); done += count) {
    count = std::min(random.between(1, random.one_in(4) ? kElementwiseBatch : 70),
                     std::ssize(codes) - done);
    const int64_t from_skew = random.between(0, 63);
    const int64_t to_skew = random.between(0, 63);
    std::vector<char> from(from_skew + (count * from_width));
    std::vector<char> to(to_skew + (count * to_width));
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(&from[from_skew + (i * from_width)], &codes[done + i], from_width);
    }
    const int64_t too_large = apply(step, &from[from_skew], &to[to_skew], count);
    if (overflows != nullptr) *overflows += too_large;
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(&results[done + i], &to[to_skew + (i * to_width)], to_width);
    }
  }
  return results;
}

Codes cast(DType from, DType to, const Codes& codes, int64_t* overflows = nullptr) {
  return applied({Step::Kind::kCast, from, to}, codes, overflows);
}

uint64_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
float float_of(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }

bool is_same(double left, double right) {
  if (std::isnan(left)) return std::isnan(right);
  return std::bit_cast<uint64_t>(left) == std::bit_cast<uint64_t>(right);
}

Codes every_code(const Format& format) {
  Codes codes(size_t{2} * format.sign());
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = i;
  return codes;
}

/// Each tie between two codes and its two neighbours, the special values, and random ones.
Codes rounding_edges(const Format& format) {
  Random random(1);
  Codes codes;
  for (uint32_t code = 0; code <= format.largest; ++code) {
    const double tie = (format.magnitude(code) + format.magnitude(code + 1)) / 2;
    const uint64_t bits = bits_of(static_cast<float>(random.one_in(2) ? tie : -tie));
    codes.insert(codes.end(), {bits - 1, bits, bits + 1});
  }
  for (const uint64_t bits : {0, 1, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF}) {
    codes.insert(codes.end(), {bits, bits | 0x80000000});
  }
  for (int i = 0; i < 2000; ++i) codes.push_back(random.between(0, UINT32_MAX));
  return codes;
}

TEST(Cast, WideningKeepsEveryValue) {
  for (const Format& format : kFormats) {
    const Codes floats = cast(format.dtype, kFloat32, every_code(format));
    const Codes doubles = cast(format.dtype, kFloat64, every_code(format));
    for (uint32_t code = 0; code < floats.size(); ++code) {
      const double expected = format.decode(code);
      ASSERT_TRUE(is_same(float_of(floats[code]), expected) &&
                  is_same(std::bit_cast<double>(doubles[code]), expected))
          << name_of(format.dtype) << " " << code;
    }
  }
}

TEST(Cast, NarrowingRoundsToNearestEvenAndCountsOverflows) {
  for (const Format& format : kFormats) {
    const Codes edges = rounding_edges(format);
    int64_t overflows = 0;
    const Codes codes = cast(kFloat32, format.dtype, edges, &overflows);
    for (size_t i = 0; i < edges.size(); ++i) {
      const float value = float_of(edges[i]);
      ASSERT_TRUE(is_same(format.decode(static_cast<uint32_t>(codes[i])), format.round(value)))
          << name_of(format.dtype) << " " << std::hexfloat << value;
      overflows -= format.overflows(value) ? 1 : 0;
    }
    EXPECT_EQ(overflows, 0) << name_of(format.dtype);
  }
}

TEST(Cast, EverySixteenBitValueIsRoundedToTheOtherType) {
  for (const auto& [from, to] : {std::pair(kHalf, kBrainFloat), std::pair(kBrainFloat, kHalf)}) {
    const Codes codes = cast(from.dtype, to.dtype, every_code(from));
    for (uint32_t code = 0; code < codes.size(); ++code) {
      ASSERT_TRUE(is_same(to.decode(static_cast<uint32_t>(codes[code])),
                          to.round(static_cast<float>(from.decode(code)))))
          << name_of(from.dtype) << " " << code;
    }
  }
}

TEST(Cast, Float64IsRoundedTwiceAsInPyTorch) {
  const double just_above_a_tie = 1 + 0x1p-11 + 0x1p-40;
  EXPECT_EQ(cast(kFloat64, kFloat16, {std::bit_cast<uint64_t>(just_above_a_tie)}), Codes{0x3C00});
}

TEST(Cast, AnOverflowOnTheWayCountsOnce) {
  int64_t overflows = 0;
  const Codes codes{std::bit_cast<uint64_t>(1e300), std::bit_cast<uint64_t>(-1e10),
                    std::bit_cast<uint64_t>(HUGE_VAL)};
  EXPECT_EQ(cast(kFloat64, kFloat16, codes, &overflows), (Codes{0x7C00, 0xFC00, 0x7C00}));
  EXPECT_EQ(overflows, 2);
}

TEST(Cast, PowersOfTwoHaveNoSignAndRoundHalvesUp) {
  Codes powers;
  Codes codes;
  for (int code = 0; code < 255; ++code) {
    powers.push_back(bits_of(std::ldexp(1.0F, code - 127)));
    codes.push_back(code);
  }
  EXPECT_EQ(cast(kFloat8E8M0, kFloat32, codes), powers);
  EXPECT_EQ(cast(kFloat32, kFloat8E8M0, powers), codes);
  EXPECT_EQ(cast(kFloat32, kFloat8E8M0,
                 {bits_of(1.49F), bits_of(1.5F), bits_of(-4), bits_of(0), bits_of(INFINITY)}),
            (Codes{127, 128, 129, 0, 255}));
}

TEST(Signs, NegationWrapsIntegersAndFlipsEachPartOfAFloat) {
  const auto negated = [](DType dtype, const Codes& codes) {
    return applied({Step::Kind::kNegate, dtype, dtype}, codes);
  };
  EXPECT_EQ(negated(kInt16, {0, 1, 0x8000}), (Codes{0, 0xFFFF, 0x8000}));
  EXPECT_EQ(negated(kBFloat16, {0, 0xBF80}), (Codes{0x8000, 0x3F80}));
  EXPECT_EQ(negated(kComplex32, {0x3C004000}), Codes{0xBC00C000});
}

TEST(Signs, ConjugationFlipsOnlyTheImaginaryPart) {
  EXPECT_EQ(applied({Step::Kind::kConjugate, kComplex32, kComplex32}, {0x3C004000}),
            Codes{0xBC004000});
}

}  // namespace
}  // namespace reshard
