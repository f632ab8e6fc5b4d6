#include "core/dtype.h"

#include <array>
#include <utility>

#include "core/text.h"

namespace reshard {
namespace {

using enum DType;
using enum Arithmetic;

constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {kFloat64, 8, kFloat, "float64", "F64", "DoubleStorage"},
    {kFloat32, 4, kFloat, "float32", "F32", "FloatStorage"},
    {kFloat16, 2, kFloat, "float16", "F16", "HalfStorage"},
    {kBFloat16, 2, kFloat, "bfloat16", "BF16", "BFloat16Storage"},
    {kFloat8E4M3, 1, kFloat, "float8_e4m3fn", "F8_E4M3", ""},
    {kFloat8E5M2, 1, kFloat, "float8_e5m2", "F8_E5M2", ""},
    {kFloat8E4M3Fnuz, 1, kFloat, "float8_e4m3fnuz", "F8_E4M3FNUZ", ""},
    {kFloat8E5M2Fnuz, 1, kFloat, "float8_e5m2fnuz", "F8_E5M2FNUZ", ""},
    {kFloat8E8M0, 1, kFloat, "float8_e8m0fnu", "F8_E8M0", ""},
    {kFloat4E2M1x2, 1, kOpaque, "float4_e2m1fn_x2", "F4", ""},
    {kInt64, 8, kInteger, "int64", "I64", "LongStorage"},
    {kInt32, 4, kInteger, "int32", "I32", "IntStorage"},
    {kInt16, 2, kInteger, "int16", "I16", "ShortStorage"},
    {kInt8, 1, kInteger, "int8", "I8", "CharStorage"},
    {kUInt64, 8, kInteger, "uint64", "U64", ""},
    {kUInt32, 4, kInteger, "uint32", "U32", ""},
    {kUInt16, 2, kInteger, "uint16", "U16", ""},
    {kUInt8, 1, kInteger, "uint8", "U8", "ByteStorage"},
    {kBool, 1, kOpaque, "bool", "BOOL", "BoolStorage"},
    {kComplex128, 16, kComplex, "complex128", "", "ComplexDoubleStorage"},
    {kComplex64, 8, kComplex, "complex64", "C64", "ComplexFloatStorage"},
    {kComplex32, 4, kComplex, "complex32", "", ""},
    {kBits16, 2, kOpaque, "bits16", "", ""},
    {kBits8, 1, kOpaque, "bits8", "", ""},
    {kBits4x2, 1, kOpaque, "bits4x2", "", ""},
    {kBits2x4, 1, kOpaque, "bits2x4", "", ""},
    {kBits1x8, 1, kOpaque, "bits1x8", "", ""},
});

constexpr bool is_in_enum_order() {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (static_cast<size_t>(kDTypes[i].dtype) != i) return false;
  }
  return true;
}
static_assert(is_in_enum_order());

constexpr auto kShortNames = std::to_array<std::pair<std::string_view, DType>>({
    {"fp64", kFloat64},
    {"f64", kFloat64},
    {"double", kFloat64},
    {"fp32", kFloat32},
    {"f32", kFloat32},
    {"float", kFloat32},
    {"fp16", kFloat16},
    {"f16", kFloat16},
    {"half", kFloat16},
    {"bf16", kBFloat16},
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
