#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "reshard/export.h"

namespace reshard {

/// PyTorch's element types.
enum class DType : uint8_t {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0,
  kFloat4E2M1x2,
  kInt64,
  kInt32,
  kInt16,
  kInt8,
  kUInt64,
  kUInt32,
  kUInt16,
  kUInt8,
  kBool,
  kComplex128,
  kComplex64,
  kComplex32,
  kBits16,
  kBits8,
  kBits4x2,
  kBits2x4,
  kBits1x8,
};

/// PyTorch's name for a dtype, such as "bfloat16".
RESHARD_API std::string_view name_of(DType dtype);
/// The size of one element in bytes.
RESHARD_API int64_t width_of(DType dtype);
/// Parses PyTorch's name for a dtype, or a usual short one such as "bf16", "fp32" or "half".
RESHARD_API std::optional<DType> parse_dtype(std::string_view name);

}  // namespace reshard
