// Interprets the calls by which a pickle would rebuild tensors.
#pragma once

#include <map>
#include <tuple>

#include "core/value.h"

namespace reshard {

/// Whether the value stands for a tensor of any kind, readable or not.
bool is_tensor_call(Value value);

/// The dtype that a global such as torch.float32 names. Throws Malformed for any other.
DType dtype_of(Value global);

/// A tensor subclass, such as DTensor, that has no storage but keeps its data in its state.
struct WrapperTensor {
  std::string_view module_name;
  std::string_view class_name;
  DType dtype = DType::kFloat32;
  Dims shape;
  Value state;
};

std::optional<WrapperTensor> wrapper_of(Value call);

/// Turns one file's calls into Tensors. Equal views of a storage share one, so that ties survive.
class TensorRebuilder {
 public:
  /// `file` names the file in messages.
  explicit TensorRebuilder(std::string file) : file_(std::move(file)) {}

  /// Makes the tensor, called `name` in messages. A sparse, meta or quantized one is unreadable.
  Tensor rebuild(Value call, std::string_view name);

  Tensor unreadable(DType dtype, Dims shape, std::string_view name, std::string_view what) const;

 private:
  Tensor view(Value arguments, std::optional<DType> dtype, size_t flags_position);

  std::string file_;
  /// How much larger the views so far are than their storages.
  int64_t broadcast_bytes_ = 0;
  std::map<std::tuple<const Source*, DType, int64_t, Dims, Dims>, Tensor> views_;
};

}  // namespace reshard
