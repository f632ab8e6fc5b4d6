#include "state/unknown_keys.h"

namespace reshard {

bool could_describe_layout(Value value) {
  using enum Value::Kind;
  if (value.is(kBool)) return value.boolean();
  if (value.is_sequence()) return !value.items().empty();
  if (value.is(kDict)) return !value.pairs().empty();
  return !value.is_none() && !value.is(kFloat);
}

Error unknown_key_error(std::string_view file, std::string_view key) {
  return unsupported(
      "{}: its key '{}' is unknown, and may describe a layout that reshard would get wrong", file,
      key);
}

void make_state_unreadable(Parameter& parameter, const Error& problem) {
  const auto make_unreadable = [&](Tensor& tensor) {
    tensor = Tensor::unreadable(tensor.dtype(), tensor.shape(), problem);
  };
  if (parameter.master) make_unreadable(*parameter.master);
  for (NamedTensor& slot : parameter.slots) make_unreadable(slot.tensor);
}

}  // namespace reshard
