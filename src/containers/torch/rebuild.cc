#include "containers/torch/rebuild.h"

#include "base/text.h"

namespace reshard {
namespace {

/// How far a file's views may exceed their storages. A few bytes could otherwise fill a disk.
constexpr int64_t kMostBroadcastBytes = int64_t{64} << 30;

struct Call {
  std::string_view function;
  Value arguments;
  Value state;
};

/// Looks through the calls that only make a tensor a Parameter or give it a class and attributes.
Call innermost(Value value) {
  constexpr int kMostLayers = 8;
  Call call{value.type_name(), value.object().arguments, {}};
  for (int layer = 0; layer < kMostLayers; ++layer) {
    if (call.function.starts_with("_rebuild_from_type")) {
      call = {call.arguments.at(0).type_name(), call.arguments.at(2), call.arguments.at(3)};
    } else if (call.function.starts_with("_rebuild_parameter") || call.function == "Parameter") {
      const Value data = call.arguments.at(0);
      call = {data.type_name(), data.object().arguments, {}};
    } else {
      break;
    }
  }
  return call;
}

/// Transformer Engine pickles its FP8 and FP4 tensors by functions of its own. Its older releases
/// use a class method, which a pickle spells as a call of getattr.
bool is_transformer_engine_tensor(Value object) {
  const Value function = object.object().callable;
  if (!function.is(Value::Kind::kObject))
    return object.module_name().starts_with("transformer_engine") &&
           object.type_name().ends_with("_in_reduce_ex");
  const Value names = function.object().arguments;
  return function.type_name() == "getattr" && names.is_sequence() && names.items().size() == 2 &&
         names.at(0).module_name().starts_with("transformer_engine") &&
         names.at(1).is_string("_make_in_reduce_ex");
}

/// For training in float8 or int8, torchao wraps each weight in a subclass that quantizes it on
/// the way to the matrix product. The weight inside has its full precision.
std::optional<Value> weight_inside(const WrapperTensor& wrapper) {
  if (!wrapper.module_name.starts_with("torchao.")) return std::nullopt;
  const std::string_view name = wrapper.class_name;
  Value inner;
  if (name.starts_with("WeightWith") && name.ends_with("Float8CastTensor")) {
    inner = wrapper.state.get("_tensor");
  } else if (name.ends_with("TrainingWeightWrapperTensor") ||
             is_one_of(name,
                       {"Int8MixedPrecisionTrainingLinearWeight", "BitNetTrainingLinearWeight"})) {
    inner = wrapper.state.get("_data");
  }
  if (!is_tensor_call(inner) || wrapper_of(inner)) return std::nullopt;
  return inner;
}

bool has_flag(Value flags, std::string_view name) {
  const Value flag = flags.get(name);
  return !flag.is_none() && flag.boolean();
}

}  // namespace

bool is_tensor_call(Value value) {
  if (!value.is(Value::Kind::kObject)) return false;
  if (is_transformer_engine_tensor(value)) return true;
  const std::string_view module_name = value.module_name();
  if (module_name == "torch.nn.parameter") return value.type_name() == "Parameter";
  return module_name.starts_with("torch.") && value.type_name().starts_with("_rebuild_");
}

DType dtype_of(Value global) {
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::torch_name, global.type_name());
  if (!dtype) throw Malformed("expected a dtype, found {}", global.describe());
  return *dtype;
}

std::optional<WrapperTensor> wrapper_of(Value call) {
  const auto [function, arguments, state] = innermost(call);
  if (function != "_rebuild_wrapper_subclass") return std::nullopt;
  WrapperTensor wrapper{arguments.at(0).module_name(), arguments.at(0).type_name(),
                        dtype_of(arguments.at(1)), arguments.at(2).dims(), state};
  checked_numel(wrapper.shape);
  return wrapper;
}

Tensor TensorRebuilder::rebuild(Value call, std::string_view name) {
  if (is_transformer_engine_tensor(call)) {
    return unreadable(DType::kBits8, {}, name,
                      "a quantized tensor of Transformer Engine, whose layout is not known");
  }
  const auto [function, arguments, state] = innermost(call);
  if (is_one_of(function, {"_rebuild_tensor", "_rebuild_tensor_v2"})) {
    return view(arguments, std::nullopt, /*flags_position=*/6);
  }
  if (function == "_rebuild_tensor_v3") {
    const Value type = arguments.at(6);
    if (const std::optional<DType> dtype = find_dtype(&DTypeInfo::torch_name, type.type_name())) {
      return view(arguments, dtype, /*flags_position=*/7);
    }
    return unreadable(DType::kBits8, arguments.at(2).dims(), name,
                      "of the unknown dtype " + type.describe());
  }
  if (const std::optional<WrapperTensor> wrapper = wrapper_of(call)) {
    if (const std::optional<Value> inner = weight_inside(*wrapper)) {
      Tensor weight = rebuild(*inner, name);
      if (weight.dtype() == wrapper->dtype && weight.shape() == wrapper->shape) return weight;
    }
    return unreadable(wrapper->dtype, wrapper->shape, name,
                      formatted("a {}, whose layout is not known", wrapper->class_name));
  }
  if (function == "_rebuild_meta_tensor_no_storage") {
    return unreadable(dtype_of(arguments.at(0)), arguments.at(1).dims(), name,
                      "on the meta device, so no values were saved for it");
  }
  if (function == "_rebuild_sparse_tensor") {
    return unreadable(DType::kBits8, {}, name, "a sparse tensor, and only dense ones are read");
  }
  if (function == "_rebuild_qtensor") {
    return unreadable(DType::kBits8, arguments.at(2).dims(), name,
                      "a quantized tensor, whose scale no other format can hold");
  }
  return unreadable(DType::kBits8, {}, name, formatted("made by {}, which is not known", function));
}

Tensor TensorRebuilder::unreadable(DType dtype, Dims shape, std::string_view name,
                                   std::string_view what) const {
  return Tensor::unreadable(dtype, std::move(shape),
                            unsupported("{}: '{}' is {}", file_, name, what)
                                .with_tensor(std::string(name))
                                .with_cause(Cause::kUnreadableTensor));
}

/// Makes a view from arguments that start with the storage, offset, size and stride.
Tensor TensorRebuilder::view(Value arguments, std::optional<DType> dtype, size_t flags_position) {
  const Storage& storage = arguments.at(0).storage();
  if (!storage.elements) throw Malformed("a tensor lies in a storage of an unknown class");
  const DType type = dtype.value_or(storage.dtype);
  const int64_t offset_bytes = checked_multiply(arguments.at(1).integer(), width_of(type));
  const Dims shape = arguments.at(2).dims();
  const Dims strides = arguments.at(3).dims();
  Tensor tensor = Tensor::stored(storage.source, type, shape, offset_bytes, strides);
  // Unrelated empty tensors share a storage too.
  if (tensor.numel() > 0) {
    const auto key = std::tuple(storage.source.get(), type, offset_bytes, shape, strides);
    const auto [view, is_new] = views_.emplace(key, tensor);
    tensor = view->second;
    const int64_t excess = tensor.size_bytes() - storage.source->size_bytes();
    if (is_new && excess > 0) broadcast_bytes_ = checked_add(broadcast_bytes_, excess);
    if (broadcast_bytes_ > kMostBroadcastBytes) {
      throw Malformed("a {} repeats the elements of its storage beyond the limit of {} for a file",
                      tensor.describe(), human_bytes(kMostBroadcastBytes));
    }
  }
  const Value flags =
      flags_position < arguments.items().size() ? arguments.at(flags_position) : Value();
  if (has_flag(flags, "conj")) tensor = tensor.conjugated();
  return has_flag(flags, "neg") ? tensor.negated() : tensor;
}

}  // namespace reshard
