// What each container calls each element type.
#pragma once

#include <span>

#include "reshard/dtype.h"

namespace reshard {

enum class Arithmetic : uint8_t { kFloat, kInteger, kComplex, kOpaque };

struct DTypeInfo {
  DType dtype;
  int64_t width_bytes;
  Arithmetic arithmetic;
  std::string_view torch_name;
  std::string_view safetensors_name;  ///< Empty if safetensors has no such type.
  std::string_view storage_class;     ///< Empty if torch saves it in an UntypedStorage.
};

const DTypeInfo& info_of(DType dtype);

/// The dtype whose `field` is `name`.
std::optional<DType> find_dtype(std::string_view DTypeInfo::* field, std::string_view name);

/// Whether a dtype can be cast. Packed 4-bit floats count as opaque, as they do in PyTorch's casts.
inline bool is_floating(DType dtype) { return info_of(dtype).arithmetic == Arithmetic::kFloat; }

}  // namespace reshard
