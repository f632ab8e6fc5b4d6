// Python and JSON values as inert data. Nothing here is ever called or imported: an object only
// records how it would be made, so unknown classes can be carried and written back.
#pragma once

#include <deque>
#include <initializer_list>
#include <memory_resource>

#include "core/tensor.h"

namespace reshard {

struct Pair;
struct Object;
struct Storage;
struct Document;

/// A reference to a node in an Arena, which must outlive it. Values may form cycles. Asking for
/// the wrong type throws Malformed.
class Value {
 public:
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInteger,
    kBigInteger,  ///< Beyond 64 bits; its text is the little-endian two's complement.
    kFloat,
    kString,
    kBytes,
    kByteArray,
    kTuple,
    kList,
    kSet,
    kFrozenSet,
    kDict,
    kGlobal,
    kObject,
    kStorage,
  };
  struct Node {
    Kind kind;
  };

  /// Makes None.
  Value() = default;

  Kind kind() const { return node_ != nullptr ? node_->kind : Kind::kNone; }
  bool is(Kind kind) const { return this->kind() == kind; }
  bool is_none() const { return node_ == nullptr; }
  bool is_sequence() const { return is(Kind::kTuple) || is(Kind::kList); }
  /// A dict, or an object that was filled like one, such as an OrderedDict.
  bool is_mapping() const;
  bool is_string(std::string_view text) const { return is(Kind::kString) && this->text() == text; }

  bool boolean() const;
  int64_t integer() const;
  /// The value of a float or an integer.
  double real() const;
  /// The contents of a string, of bytes or of a big integer.
  std::string_view text() const;
  /// The items of a tuple, a list or a set.
  std::span<const Value> items() const;
  /// The keys and values of a mapping.
  std::span<const Pair> pairs() const;
  /// The numbers in a sequence of integers or in a torch.Size.
  Dims dims() const;
  const Object& object() const;
  Storage& storage() const;

  /// The module and name of a global, or of what makes an object. Empty for any other value.
  std::string_view module_name() const;
  std::string_view type_name() const;

  /// An object's attributes, in whichever form its state has them; otherwise a mapping's pairs.
  std::span<const Pair> fields() const;
  /// The field called `name`, if there is one.
  std::optional<Value> find(std::string_view name) const;
  /// The field called `name`, or None if it is absent.
  Value get(std::string_view name) const { return find(name).value_or(Value()); }
  Value at(std::string_view name) const;
  Value at(size_t index) const;

  const void* identity() const { return node_; }
  /// Names the value's type for messages, as in "a list" or "argparse.Namespace".
  std::string describe() const;

 private:
  friend class Arena;
  explicit Value(Node* node) : node_(node) {}
  template <typename T>
  T& as(bool is_right_kind, const char* expected) const;

  Node* node_ = nullptr;
};

struct Pair {
  Value key;
  Value value;
};

/// The record of a call, and of what was then done to its result.
struct Object : Value::Node {
  enum class Made : uint8_t { kByCall, kByNew, kByNewWithKeywords };

  /// What was put into an object that is itself a container.
  struct Contents {
    Value items;  ///< A list, or None.
    Value pairs;  ///< A dict, or None.
  };

  Made made = Made::kByCall;
  bool has_state = false;
  Value callable;
  Value arguments;  ///< A tuple; with keywords, a tuple of the tuple and the dict.
  Value state;
  Contents* contents = nullptr;
};

/// One record of a torch.save file.
struct Storage : Value::Node {
  DType dtype = DType::kUInt8;
  bool is_untyped = false;
  /// The bytes that tensors view, if the storage was read from a file.
  SourcePtr source;
  /// The elements to write for the storage. Unset if its type cannot be read.
  std::optional<Tensor> elements;
};

/// Makes values and owns them. Nodes cost no more than their bytes, and are all freed at once.
class Arena {
 public:
  static Value boolean(bool value);
  Value integer(int64_t value);
  Value real(double value);
  Value string(std::string_view text) { return text_of(Value::Kind::kString, text); }
  Value text_of(Value::Kind kind, std::string_view text);
  Value tuple(std::span<const Value> items);
  Value tuple(std::initializer_list<Value> items) { return tuple(std::span(items)); }
  /// Makes a list, a set or a frozen set.
  Value collection(Value::Kind kind, std::span<const Value> items = {});
  Value list(std::span<const Value> items = {}) { return collection(Value::Kind::kList, items); }
  Value list(std::initializer_list<Value> items) { return list(std::span(items)); }
  Value strings(std::span<const std::string> texts);
  Value integers(const Dims& numbers, Value::Kind kind = Value::Kind::kList);
  Value dict(std::initializer_list<std::pair<std::string_view, Value>> fields = {});
  Value global(std::string_view module_name, std::string_view name);
  Value object(Object::Made made, Value callable, Value arguments);
  Value call(Value callable, std::initializer_list<Value> arguments);
  Value storage(DType dtype, bool is_untyped);

  /// Adds to a list, a set or an object of this arena.
  void append(Value collection, std::span<const Value> items);
  void append(Value collection, Value item) { append(collection, std::span(&item, 1)); }
  /// Adds keys and values, given in turn, to a dict or an object of this arena.
  void extend(Value mapping, std::span<const Value> keys_and_values);
  void insert(Value mapping, Value key, Value value);
  void insert(Value mapping, std::string_view key, Value value) {
    insert(mapping, string(key), value);
  }
  /// A copy of a mapping as a dict, in which `key` has `value`.
  Value with(Value mapping, std::string_view key, Value value);
  /// A copy of a mapping as a dict, which lacks `key`.
  Value without(Value mapping, std::string_view key);
  static void set_state(Value object, Value state);

  /// Every global that was made here, whether or not any value still refers to it.
  std::span<const Value> globals() const { return globals_; }

  /// Keeps another arena alive, so that values here may refer to its values.
  void keep(std::shared_ptr<const Arena> other) { kept_.push_back(std::move(other)); }
  /// Keeps a document's arena alive, and returns the document's root.
  Value retain(const Document& document);

 private:
  template <typename T>
  T* allocate(size_t count = 1);
  template <typename T>
  Value make(const T& node);
  template <typename T>
  std::span<T> grow(Value container, size_t count);
  Object::Contents& contents_of(Value object);

  std::pmr::monotonic_buffer_resource memory_{4096};
  std::deque<Storage> storages_;
  std::vector<Value> globals_;
  std::vector<std::shared_ptr<const Arena>> kept_;
};

/// A value together with what keeps it alive.
struct Document {
  std::shared_ptr<const Arena> arena;
  Value root;
};

}  // namespace reshard
