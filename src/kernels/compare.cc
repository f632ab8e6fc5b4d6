#include "kernels/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/elementwise.h"

namespace reshard {
namespace {

using Batch = std::array<double, kElementwiseBatch>;

Elements batch_of(Elements all, int64_t first) {
  const int64_t width = width_of(all.dtype);
  return {all.dtype, all.bytes.substr(first * width, kElementwiseBatch * width)};
}

double error_between(double left, double right) {
  if (left == right || (std::isnan(left) && std::isnan(right))) return 0;
  const double error = std::abs(left - right);
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

void compare_batch(Elements left, Elements right, int64_t first_position,
                   const std::optional<Tolerance>& tolerance, Difference& difference) {
  Batch lefts{};
  Batch rights{};
  if (is_real(left.dtype)) {
    to_numbers(left, lefts.data());
    to_numbers(right, rights.data());
  }
  const bool is_tolerant = tolerance && is_floating(left.dtype) && is_floating(right.dtype);
  const bool goes_by_bits = !is_tolerant && left.dtype == right.dtype;
  const Tolerance allowed = is_tolerant ? *tolerance : Tolerance();
  const int64_t width = width_of(left.dtype);
  for (int64_t i = 0, count = left.count(); i < count; ++i) {
    const double error = error_between(lefts[i], rights[i]);
    const bool is_close =
        goes_by_bits
            ? error == 0 && std::memcmp(&left.bytes[i * width], &right.bytes[i * width], width) == 0
            : error == 0 || (std::isfinite(error) &&
                             error <= allowed.absolute + (allowed.relative * std::abs(rights[i])));
    if (is_close) {
      difference.tolerated_error = std::max(difference.tolerated_error, error);
    } else {
      difference.add({1, first_position + i, error, lefts[i], rights[i]});
    }
  }
}

/// Whether any code has all bits of `pattern` set and all `clear_bits` clear. The loop vectorizes.
template <typename Code>
bool has_code(std::string_view bytes, Code pattern, Code clear_bits = 0) {
  const Code mask = pattern | clear_bits;
  Code found = 0;
  for (size_t i = 0; i < bytes.size() / sizeof(Code); ++i) {
    Code code = 0;
    std::memcpy(&code, bytes.data() + (i * sizeof(Code)), sizeof(Code));
    found |= static_cast<Code>((code & mask) == pattern);
  }
  return found != 0;
}

bool has_non_finite(Elements elements) {
  const std::string_view bytes = elements.bytes;
  switch (elements.dtype) {
    case DType::kFloat64: return has_code<uint64_t>(bytes, 0x7FF0000000000000);
    case DType::kFloat32: return has_code<uint32_t>(bytes, 0x7F800000);
    case DType::kFloat16: return has_code<uint16_t>(bytes, 0x7C00);
    case DType::kBFloat16: return has_code<uint16_t>(bytes, 0x7F80);
    case DType::kFloat8E5M2: return has_code<uint8_t>(bytes, 0x7C);
    case DType::kFloat8E4M3: return has_code<uint8_t>(bytes, 0x7F);
    case DType::kFloat8E8M0: return has_code<uint8_t>(bytes, 0xFF);
    case DType::kFloat8E4M3Fnuz:
    case DType::kFloat8E5M2Fnuz: return has_code<uint8_t>(bytes, 0x80, /*clear_bits=*/0x7F);
    default: return false;
  }
}

DType real_part_of(DType dtype) {
  switch (dtype) {
    case DType::kComplex128: return DType::kFloat64;
    case DType::kComplex64: return DType::kFloat32;
    case DType::kComplex32: return DType::kFloat16;
    default: return dtype;
  }
}

/// Wherever the saved bfloat16 is a tie rounded away from zero, copies it into `rounded`.
void accept_ties(Elements wide, Elements saved, char* rounded) {
  constexpr uint32_t kHalfway = 0x8000;
  if (saved.bytes == std::string_view(rounded, saved.bytes.size())) return;
  for (int64_t i = 0; i < saved.count(); ++i) {
    uint32_t bits = 0;
    uint16_t code = 0;
    std::memcpy(&bits, &wide.bytes[i * sizeof(bits)], sizeof(bits));
    std::memcpy(&code, &saved.bytes[i * sizeof(code)], sizeof(code));
    if (bits + kHalfway == uint32_t{code} << 16U)
      std::memcpy(rounded + (i * sizeof(code)), &code, sizeof(code));
  }
}

}  // namespace

bool is_real(DType dtype) {
  return is_floating(dtype) || dtype == DType::kBool ||
         info_of(dtype).arithmetic == Arithmetic::kInteger;
}

void to_numbers(Elements elements, double* numbers) {
  const DType dtype = elements.dtype;
  const int64_t count = elements.count();
  if (dtype == DType::kFloat64) {
    std::ranges::copy(elements.bytes, reinterpret_cast<char*>(numbers));
  } else if (is_floating(dtype)) {
    for (int64_t first = 0; first < count; first += kElementwiseBatch) {
      const Elements batch = batch_of(elements, first);
      apply({Step::Kind::kCast, dtype, DType::kFloat64}, &batch.bytes.front(),
            reinterpret_cast<char*>(numbers + first), batch.count());
    }
  } else {
    const int64_t width = width_of(dtype);
    const int64_t unused_bits = name_of(dtype).starts_with("int") ? 64 - (8 * width) : 0;
    for (int64_t i = 0; i < count; ++i) {
      int64_t value = 0;
      std::memcpy(&value, &elements.bytes[i * width], width);
      numbers[i] = static_cast<double>(value << unused_bits >> unused_bits);  // Extends the sign.
    }
  }
}

void Difference::add(const Difference& other) {
  tolerated_error = std::max(tolerated_error, other.tolerated_error);
  if (other.count == 0) return;
  if (count == 0 || other.error > error || (other.error == error && other.position < position)) {
    position = other.position;
    error = other.error;
    left = other.left;
    right = other.right;
  }
  count += other.count;
}

Difference compare(Elements left, Elements right, int64_t first_position,
                   const std::optional<Tolerance>& tolerance) {
  Difference difference;
  if (left.dtype == right.dtype && left.bytes == right.bytes) return difference;
  for (int64_t first = 0; first < left.count(); first += kElementwiseBatch) {
    compare_batch(batch_of(left, first), batch_of(right, first), first_position + first, tolerance,
                  difference);
  }
  return difference;
}

Difference compare_rounded(Elements wide, Elements narrow, int64_t first_position) {
  if (wide.dtype == narrow.dtype) return compare(wide, narrow, first_position, Tolerance());
  Difference difference;
  std::array<char, sizeof(Batch)> rounded{};
  for (int64_t first = 0; first < wide.count(); first += kElementwiseBatch) {
    const Elements batch = batch_of(narrow, first);
    apply({Step::Kind::kCast, wide.dtype, narrow.dtype}, &batch_of(wide, first).bytes.front(),
          rounded.data(), batch.count());
    if (wide.dtype == DType::kFloat32 && narrow.dtype == DType::kBFloat16)
      accept_ties(batch_of(wide, first), batch, rounded.data());
    difference.add(compare({narrow.dtype, {rounded.data(), batch.bytes.size()}}, batch,
                           first_position + first, Tolerance()));
  }
  return difference;
}

NonFinite count_non_finite(Elements elements) {
  elements.dtype = real_part_of(elements.dtype);
  NonFinite found;
  if (!has_non_finite(elements)) return found;
  Batch numbers{};
  for (int64_t first = 0; first < elements.count(); first += kElementwiseBatch) {
    const Elements batch = batch_of(elements, first);
    to_numbers(batch, numbers.data());
    for (const double number : std::span(numbers).first(batch.count()))
      found.add({std::isnan(number) ? 1 : 0, std::isinf(number) ? 1 : 0});
  }
  return found;
}

}  // namespace reshard
