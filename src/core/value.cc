#include "core/value.h"

#include <array>

#include "base/text.h"
#include "core/value_nodes.h"

namespace reshard {

using enum Value::Kind;

template <typename T>
T& Value::as(bool is_right_kind, const char* expected) const {
  if (!is_right_kind || node_ == nullptr) {
    throw Malformed("expected {}, found {}", expected, describe());
  }
  return *static_cast<T*>(node_);
}

bool Value::is_mapping() const {
  if (!is(kObject)) return is(kDict);
  const Object::Contents* contents = object().contents;
  return (contents != nullptr && !contents->pairs.is_none()) ||
         is_one_of(type_name(), {"OrderedDict", "defaultdict"});
}

bool Value::boolean() const { return as<nodes::Integer>(is(kBool), "true or false").value != 0; }

int64_t Value::integer() const { return as<nodes::Integer>(is(kInteger), "an integer").value; }

double Value::real() const {
  if (is(kInteger)) return static_cast<double>(integer());
  return as<nodes::Float>(is(kFloat), "a number").value;
}

std::string_view Value::text() const {
  auto& node = as<nodes::Fixed<char>>(
      is(kString) || is(kBytes) || is(kByteArray) || is(kBigInteger), "a string");
  return {node.data(), node.size};
}

std::span<const Value> Value::items() const {
  if (is(kTuple)) {
    auto& node = as<nodes::Fixed<Value>>(true, "a tuple");
    return {node.data(), node.size};
  }
  const auto& node = as<nodes::Growing<Value>>(is(kList) || is(kSet) || is(kFrozenSet), "a list");
  return {node.data, node.size};
}

std::span<const Pair> Value::pairs() const {
  if (is(kObject) && is_mapping()) {
    const Object::Contents* contents = object().contents;
    if (contents == nullptr || contents->pairs.is_none()) return {};
    return contents->pairs.pairs();
  }
  const auto& node = as<nodes::Growing<Pair>>(is(kDict), "a dict");
  return {node.data, node.size};
}

Dims Value::dims() const {
  const bool is_torch_size = is(kObject) && type_name() == "Size";
  const std::span<const Value> numbers = (is_torch_size ? object().arguments.at(0) : *this).items();
  Dims dims;
  dims.reserve(numbers.size());
  for (const Value number : numbers) dims.push_back(number.integer());
  return dims;
}

const Object& Value::object() const { return as<Object>(is(kObject), "an object"); }

Storage& Value::storage() const { return as<Storage>(is(kStorage), "a storage"); }

std::string_view Value::module_name() const {
  const Value type = is(kObject) ? object().callable : *this;
  return type.is(kGlobal) ? type.as<nodes::Global>(true, "a class").module_name : "";
}

std::string_view Value::type_name() const {
  const Value type = is(kObject) ? object().callable : *this;
  return type.is(kGlobal) ? type.as<nodes::Global>(true, "a class").name : "";
}

std::span<const Pair> Value::fields() const {
  if (is_mapping()) return pairs();
  if (!is(kObject)) return {};
  Value state = object().state;
  // A class with __slots__ has the state (dict or None, dict of slots).
  if (state.is(kTuple) && state.items().size() == 2) {
    state = state.at(1).is(kDict) ? state.at(1) : state.at(0);
  }
  return state.is_mapping() ? state.pairs() : std::span<const Pair>();
}

std::optional<Value> Value::find(std::string_view name) const {
  const std::span<const Pair> all = fields();
  // Of equal keys the last one counts, in Python and in its JSON.
  for (auto pair = all.rbegin(); pair != all.rend(); ++pair) {
    if (pair->key.is_string(name)) return pair->value;
  }
  return std::nullopt;
}

Value Value::at(std::string_view name) const {
  if (const std::optional<Value> value = find(name)) return *value;
  throw Malformed("expected the field '{}' in {}", name, describe());
}

Value Value::at(size_t index) const {
  const std::span<const Value> all = items();
  if (index >= all.size()) {
    throw Malformed("expected at least {} items, found {}", index + 1, all.size());
  }
  return all[index];
}

std::string Value::describe() const {
  if (!type_name().empty()) return formatted("{}.{}", module_name(), type_name());
  constexpr std::array kNames{"None",    "a boolean", "an integer", "a huge integer",
                              "a float", "a string",  "bytes",      "a bytearray",
                              "a tuple", "a list",    "a set",      "a frozenset",
                              "a dict",  "a global",  "an object",  "a storage"};
  return kNames[static_cast<size_t>(kind())];
}

}  // namespace reshard
