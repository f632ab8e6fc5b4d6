#include "core/dtype.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "base/text.h"

namespace reshard {
namespace {

constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {DType::kFloat64, 8, Arithmetic::kFloat, "float64", "F64", "DoubleStorage"},
    {DType::kFloat32, 4, Arithmetic::kFloat, "float32", "F32", "FloatStorage"},
    {DType::kFloat16, 2, Arithmetic::kFloat, "float16", "F16", "HalfStorage"},
    {DType::kBFloat16, 2, Arithmetic::kFloat, "bfloat16", "BF16", "BFloat16Storage"},
    {DType::kFloat8E4M3, 1, Arithmetic::kFloat, "float8_e4m3fn", "F8_E4M3", ""},
    {DType::kFloat8E5M2, 1, Arithmetic::kFloat, "float8_e5m2", "F8_E5M2", ""},
    {DType::kFloat8E4M3Fnuz, 1, Arithmetic::kFloat, "float8_e4m3fnuz", "F8_E4M3FNUZ", ""},
    {DType::kFloat8E5M2Fnuz, 1, Arithmetic::kFloat, "float8_e5m2fnuz", "F8_E5M2FNUZ", ""},
    {DType::kFloat8E8M0, 1, Arithmetic::kFloat, "float8_e8m0fnu", "F8_E8M0", ""},
    {DType::kFloat4E2M1x2, 1, Arithmetic::kOpaque, "float4_e2m1fn_x2", "F4", ""},
    {DType::kInt64, 8, Arithmetic::kInteger, "int64", "I64", "LongStorage"},
    {DType::kInt32, 4, Arithmetic::kInteger, "int32", "I32", "IntStorage"},
    {DType::kInt16, 2, Arithmetic::kInteger, "int16", "I16", "ShortStorage"},
    {DType::kInt8, 1, Arithmetic::kInteger, "int8", "I8", "CharStorage"},
    {DType::kUInt64, 8, Arithmetic::kInteger, "uint64", "U64", ""},
    {DType::kUInt32, 4, Arithmetic::kInteger, "uint32", "U32", ""},
    {DType::kUInt16, 2, Arithmetic::kInteger, "uint16", "U16", ""},
    {DType::kUInt8, 1, Arithmetic::kInteger, "uint8", "U8", "ByteStorage"},
    {DType::kBool, 1, Arithmetic::kOpaque, "bool", "BOOL", "BoolStorage"},
    {DType::kComplex128, 16, Arithmetic::kComplex, "complex128", "", "ComplexDoubleStorage"},
    {DType::kComplex64, 8, Arithmetic::kComplex, "complex64", "C64", "ComplexFloatStorage"},
    {DType::kComplex32, 4, Arithmetic::kComplex, "complex32", "", ""},
    {DType::kBits16, 2, Arithmetic::kOpaque, "bits16", "", ""},
    {DType::kBits8, 1, Arithmetic::kOpaque, "bits8", "", ""},
    {DType::kBits4x2, 1, Arithmetic::kOpaque, "bits4x2", "", ""},
    {DType::kBits2x4, 1, Arithmetic::kOpaque, "bits2x4", "", ""},
    {DType::kBits1x8, 1, Arithmetic::kOpaque, "bits1x8", "", ""},
});

// `info_of` indexes the table by the enum.
static_assert(std::ranges::adjacent_find(kDTypes, std::greater_equal(), &DTypeInfo::dtype) ==
                  kDTypes.end() &&
              static_cast<size_t>(kDTypes.back().dtype) + 1 == kDTypes.size());

constexpr auto kShortNames = std::to_array<std::pair<std::string_view, DType>>({
    {"fp64", DType::kFloat64},
    {"f64", DType::kFloat64},
    {"double", DType::kFloat64},
    {"fp32", DType::kFloat32},
    {"f32", DType::kFloat32},
    {"float", DType::kFloat32},
    {"fp16", DType::kFloat16},
    {"f16", DType::kFloat16},
    {"half", DType::kFloat16},
    {"bf16", DType::kBFloat16},
});

}  // namespace

const DTypeInfo& info_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

std::string_view name_of(DType dtype) { return info_of(dtype).torch_name; }

int64_t width_of(DType dtype) { return info_of(dtype).width_bytes; }

std::optional<DType> find_dtype(std::string_view DTypeInfo::* field, std::string_view name) {
  for (const DTypeInfo& info : kDTypes) {
    if (!name.empty() && info.*field == name) return info.dtype;
  }
  return std::nullopt;
}

std::optional<DType> parse_dtype(std::string_view name) {
  std::string plain = lowercase(name);
  if (plain.starts_with("torch.")) plain.erase(0, std::string_view("torch.").size());
  for (const auto& [short_name, dtype] : kShortNames) {
    if (plain == short_name) return dtype;
  }
  return find_dtype(&DTypeInfo::torch_name, plain);
}

}  // namespace reshard
