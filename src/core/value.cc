#include "core/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "base/text.h"

namespace reshard {
namespace {
namespace nodes {

struct Integer : Value::Node {
  int64_t value;
};

struct Float : Value::Node {
  double value;
};

/// Text or a tuple, whose elements follow the node in memory.
template <typename Element>
struct alignas(Value) Fixed : Value::Node {
  uint32_t size;

  Element* data() { return reinterpret_cast<Element*>(this + 1); }
};

/// A list, a set or a dict. Pickles refer to these while they are still being filled.
template <typename Element>
struct Growing : Value::Node {
  uint8_t capacity_log2;  ///< Zero while the capacity is just the size.
  uint32_t size;
  Element* data;
};

struct Global : Value::Node {
  std::string_view module_name;
  std::string_view name;
};

}  // namespace nodes

using enum Value::Kind;

uint32_t checked_size(size_t size) {
  if (size > std::numeric_limits<int32_t>::max()) throw Malformed("a value is too large");
  return static_cast<uint32_t>(size);
}

template <typename Element>
nodes::Fixed<Element>* make_fixed(std::pmr::memory_resource& memory, Value::Kind kind,
                                  std::span<const Element> elements) {
  using Node = nodes::Fixed<Element>;
  void* place = memory.allocate(sizeof(Node) + elements.size_bytes(), alignof(Node));
  Node* node =
      std::construct_at(static_cast<Node*>(place), Node{{kind}, checked_size(elements.size())});
  std::uninitialized_copy(elements.begin(), elements.end(), node->data());
  return node;
}

}  // namespace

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
  return mapped(numbers, [](const Value number) { return number.integer(); });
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

template <typename T>
T* Arena::allocate(size_t count) {
  static_assert(std::is_trivially_destructible_v<T>);
  return static_cast<T*>(memory_.allocate(count * sizeof(T), alignof(T)));
}

template <typename T>
Value Arena::make(const T& node) {
  return Value(std::construct_at(allocate<T>(), node));
}

/// Makes room for `count` more elements. Most containers are filled once, and get an exact fit.
template <typename T>
std::span<T> Arena::grow(Value container, size_t count) {
  auto& node = *static_cast<nodes::Growing<T>*>(container.node_);
  const size_t size = checked_size(node.size + count);
  size_t capacity = node.capacity_log2 == 0 ? node.size : size_t{1} << node.capacity_log2;
  if (size > capacity) {
    capacity = node.size == 0 ? size : std::bit_ceil(size);
    if (node.size > 0) node.capacity_log2 = static_cast<uint8_t>(std::countr_zero(capacity));
    T* data = allocate<T>(capacity);
    std::uninitialized_copy_n(node.data, node.size, data);
    node.data = data;
  }
  const std::span<T> added(node.data + node.size, count);
  node.size = static_cast<uint32_t>(size);
  return added;
}

Value Arena::boolean(bool value) {
  static std::array<nodes::Integer, 2> booleans{{{{kBool}, 0}, {{kBool}, 1}}};
  return Value(&booleans[value ? 1 : 0]);
}

Value Arena::integer(int64_t value) {
  static auto small = [] {
    std::array<nodes::Integer, 1025> all{};
    for (size_t i = 0; i < all.size(); ++i) all[i] = {{kInteger}, static_cast<int64_t>(i)};
    return all;
  }();
  if (value >= 0 && value < std::ssize(small)) return Value(&small[value]);
  return make(nodes::Integer{{kInteger}, value});
}

Value Arena::real(double value) { return make(nodes::Float{{kFloat}, value}); }

Value Arena::text_of(Value::Kind kind, std::string_view text) {
  return Value(make_fixed<char>(memory_, kind, text));
}

Value Arena::tuple(std::span<const Value> items) {
  static nodes::Fixed<Value> empty{{kTuple}, 0};
  return Value(items.empty() ? &empty : make_fixed(memory_, kTuple, items));
}

Value Arena::collection(Value::Kind kind, std::span<const Value> items) {
  const Value collection = make(nodes::Growing<Value>{{kind}, 0, 0, nullptr});
  std::ranges::copy(items, grow<Value>(collection, items.size()).begin());
  return collection;
}

Value Arena::strings(std::span<const std::string> texts) {
  const Value result = list();
  for (const std::string& text : texts) append(result, string(text));
  return result;
}

Value Arena::integers(const Dims& numbers, Value::Kind kind) {
  const auto items = mapped(numbers, [&](const int64_t number) { return integer(number); });
  return kind == kTuple ? tuple(items) : collection(kind, items);
}

Value Arena::dict(std::initializer_list<std::pair<std::string_view, Value>> fields) {
  const Value dict = make(nodes::Growing<Pair>{{kDict}, 0, 0, nullptr});
  std::ranges::transform(fields, grow<Pair>(dict, fields.size()).begin(), [&](const auto& field) {
    return Pair{string(field.first), field.second};
  });
  return dict;
}

Value Arena::global(std::string_view module_name, std::string_view name) {
  return globals_.emplace_back(
      make(nodes::Global{{kGlobal}, string(module_name).text(), string(name).text()}));
}

Value Arena::object(Object::Made made, Value callable, Value arguments) {
  return make(Object{{kObject}, made, false, callable, arguments, {}, nullptr});
}

Value Arena::call(Value callable, std::initializer_list<Value> arguments) {
  return object(Object::Made::kByCall, callable, tuple(arguments));
}

Value Arena::storage(DType dtype, bool is_untyped) {
  return Value(&storages_.emplace_back(Storage{{kStorage}, dtype, is_untyped, nullptr, {}}));
}

Object::Contents& Arena::contents_of(Value object) {
  Object::Contents*& contents = static_cast<Object*>(object.node_)->contents;
  if (contents == nullptr) contents = std::construct_at(allocate<Object::Contents>());
  return *contents;
}

void Arena::append(Value collection, std::span<const Value> items) {
  if (collection.is(kObject)) {
    Value& added = contents_of(collection).items;
    if (added.is_none()) added = list();
    collection = added;
  }
  if (!collection.is(kList) && !collection.is(kSet)) {
    throw Malformed("cannot append to {}", collection.describe());
  }
  std::ranges::copy(items, grow<Value>(collection, items.size()).begin());
}

void Arena::extend(Value mapping, std::span<const Value> keys_and_values) {
  if (mapping.is(kObject)) {
    Value& added = contents_of(mapping).pairs;
    if (added.is_none()) added = dict();
    mapping = added;
  }
  if (!mapping.is(kDict)) throw Malformed("cannot set a key of {}", mapping.describe());
  if (keys_and_values.size() % 2 != 0) throw Malformed("a key has no value");
  const std::span<Pair> added = grow<Pair>(mapping, keys_and_values.size() / 2);
  for (size_t i = 0; i < added.size(); ++i) {
    added[i] = {keys_and_values[2 * i], keys_and_values[(2 * i) + 1]};
  }
}

void Arena::insert(Value mapping, Value key, Value value) {
  extend(mapping, std::array{key, value});
}

Value Arena::with(Value mapping, std::string_view key, Value value) {
  const Value copy = dict();
  for (const Pair& pair : mapping.fields()) {
    insert(copy, pair.key, pair.key.is_string(key) ? value : pair.value);
  }
  if (!mapping.find(key)) insert(copy, key, value);
  return copy;
}

Value Arena::without(Value mapping, std::string_view key) {
  const Value copy = dict();
  for (const Pair& pair : mapping.fields()) {
    if (!pair.key.is_string(key)) insert(copy, pair.key, pair.value);
  }
  return copy;
}

Value Arena::retain(const Document& document) {
  if (document.arena.get() != this) keep(document.arena);
  return document.root;
}

void Arena::set_state(Value object, Value state) {
  if (!object.is(kObject)) throw Malformed("cannot set the state of {}", object.describe());
  auto& node = *static_cast<Object*>(object.node_);
  node.has_state = true;
  node.state = state;
}

}  // namespace reshard
