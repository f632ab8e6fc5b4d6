// The floating types narrower than float32, one element at a time, rounding as PyTorch's CPU
// kernels do. Each is written without branches, so that a loop over it becomes SIMD code.
#pragma once

#include <bit>
#include <cstdint>

namespace reshard::small_floats {

inline constexpr uint32_t kMagnitude = 0x7FFFFFFF;
inline constexpr uint32_t kInfinity = 0x7F800000;
inline constexpr uint32_t kQuiet = 0x00400000;
/// What PyTorch widens a NaN without a payload to.
inline constexpr uint32_t kBareNan = 0x7F800001;

struct Narrowed {
  uint32_t code;
  /// 1 if a finite value was too large for the type, else 0.
  uint32_t overflowed;
};

/// `condition ? yes : no` as arithmetic, which compilers vectorize even next to float operations.
constexpr uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

/// Narrows every NaN to `kNan`. PyTorch uses 0xFFFF in its SIMD kernel for float32, else 0x7FC0.
template <uint32_t kNan>
struct BFloat16 {
  using Code = uint16_t;

  static constexpr uint32_t widen(uint32_t code) { return code << 16; }

  static constexpr Narrowed narrow(uint32_t bits) {
    const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    const uint32_t magnitude = bits & kMagnitude;
    constexpr uint32_t kFirstTooLarge = 0x7F7F8000;
    return {select(magnitude > kInfinity, kNan, rounded),
            magnitude - kFirstTooLarge < kInfinity - kFirstTooLarge};
  }
};

enum class Specials : uint8_t {
  kIeee,          ///< The top exponent holds infinity and the NaNs.
  kSaturating,    ///< "fn": the top code is NaN, and overflow gives the largest value.
  kUnsignedZero,  ///< "fnuz": the code of −0 is NaN, and overflow gives it.
};

/// A float with a sign, an exponent and a mantissa. It widens to and narrows from float32 bits.
template <typename CodeType, int kMantissaBits, int kBias, Specials kSpecials>
struct Minifloat {
  using Code = CodeType;

  static constexpr int kSignShift = 32 - (8 * sizeof(Code));
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr uint32_t kSign = 0x80000000U >> kSignShift;
  static constexpr uint32_t kTop = kSign - 1;
  static constexpr uint32_t kSmallestNormal = 1U << kMantissaBits;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kLargest = kSpecials == Specials::kIeee
                                           ? kTop - kSmallestNormal
                                           : kTop - (kSpecials == Specials::kSaturating ? 1 : 0);

  static constexpr uint32_t widen(uint32_t code) {
    constexpr auto kSubnormalStep =
        std::bit_cast<float>(uint32_t{128 - kBias - kMantissaBits} << 23);
    const uint32_t magnitude = code & kTop;
    const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * kSubnormalStep;
    uint32_t bits = select(magnitude < kSmallestNormal, std::bit_cast<uint32_t>(subnormal),
                           (magnitude << kDroppedBits) + kRebias);
    bits = select(magnitude > kLargest, magnitude << kDroppedBits | kInfinity, bits);
    bits |= select(magnitude > kLargest + 1, kQuiet, 0) | (code & kSign) << kSignShift;
    return select(kSpecials == Specials::kUnsignedZero && code == kSign, kBareNan, bits);
  }

  static constexpr Narrowed narrow(uint32_t bits) {
    // Adding a float whose last place is one subnormal step lets the processor do the rounding.
    constexpr uint32_t kAligner = uint32_t{128 - kBias + kDroppedBits} << 23;
    constexpr uint32_t kBelowHalf = (1U << (kDroppedBits - 1)) - 1;
    const uint32_t magnitude = bits & kMagnitude;
    const float aligned = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kAligner);
    const uint32_t odd = magnitude >> kDroppedBits & 1;
    uint32_t code =
        select(magnitude < kRebias + (1U << 23), std::bit_cast<uint32_t>(aligned) - kAligner,
               (magnitude - kRebias + kBelowHalf + odd) >> kDroppedBits);

    const bool too_large = code > kLargest;
    const uint32_t sign = bits >> kSignShift & kSign;
    if constexpr (kSpecials == Specials::kUnsignedZero) {
      code = select(too_large, kSign, code | select(code == 0, 0, sign));
    } else {
      // Only float16 keeps a NaN's payload.
      const uint32_t nan = sizeof(Code) == 1 ? kTop : (magnitude | kQuiet) >> kDroppedBits & kTop;
      code = select(too_large, kLargest + (kSpecials == Specials::kIeee ? 1 : 0), code);
      code = select(magnitude > kInfinity, nan, code) | sign;
    }
    return {code, select(magnitude < kInfinity, too_large, 0)};
  }
};

using Float16 = Minifloat<uint16_t, 10, 15, Specials::kIeee>;
using E5M2 = Minifloat<uint8_t, 2, 15, Specials::kIeee>;
using E4M3 = Minifloat<uint8_t, 3, 7, Specials::kSaturating>;
using E5M2Fnuz = Minifloat<uint8_t, 2, 16, Specials::kUnsignedZero>;
using E4M3Fnuz = Minifloat<uint8_t, 3, 8, Specials::kUnsignedZero>;

/// A power of two, with no sign and no zero.
struct E8M0 {
  using Code = uint8_t;

  static constexpr uint32_t widen(uint32_t code) {
    return select(code == 0xFF, kBareNan, select(code == 0, kQuiet, code << 23));
  }

  static constexpr Narrowed narrow(uint32_t bits) {
    const uint32_t magnitude = bits & kMagnitude;
    // Halves round up, except for 2^-127, which is the value of code 0 itself.
    const uint32_t code = select(magnitude == kQuiet, 0, (magnitude + kQuiet) >> 23);
    return {select(magnitude < kInfinity, code, 0xFF),
            select(magnitude < kInfinity, code == 0xFF, 0)};
  }
};

}  // namespace reshard::small_floats
