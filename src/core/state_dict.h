// A saved Python tree, flattened to its leaves. Every container is read into this.
#pragma once

#include "core/value.h"

namespace reshard {

/// One step into a tree: a dict's key or a position in a list.
struct Key {
  enum class Kind : uint8_t { kString, kInteger, kListPosition };

  std::string text;
  Kind kind = Kind::kString;

  bool operator==(const Key& other) const { return text == other.text; }
};

/// The keys from the root to a leaf. They stay apart, since parameter names have dots of their own.
using KeyPath = std::vector<Key>;

/// The keys from `first` on, joined by dots.
std::string dotted(const KeyPath& path, size_t first = 0);

/// Fetches a value that is not a tensor. In a DCP that costs a read, so it waits until asked.
using ValueLoader = std::function<Document()>;

struct Leaf {
  KeyPath path;
  std::variant<Tensor, ValueLoader> content;

  static Leaf of_value(KeyPath path, Document value) {
    return {std::move(path), [value = std::move(value)] { return value; }};
  }

  const Tensor* tensor() const { return std::get_if<Tensor>(&content); }
  /// Loads the value of a leaf that is not a tensor.
  Document value() const { return std::get<ValueLoader>(content)(); }
};

using StateDict = std::vector<Leaf>;

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

StateDict state_dict_of(std::span<const NamedTensor> tensors);

int64_t count_tensors(std::span<const Leaf> leaves);

/// The distinct top-level keys, for messages. A wrapper such as "model" also gets its second key.
std::vector<std::string> top_keys(std::span<const Leaf> leaves);

/// Makes the value that represents a tensor in a tree.
using TensorValue = std::function<Value(const Tensor&, const KeyPath&)>;

/// Rebuilds the nested dicts and lists, without the first `skipped_keys` of each path.
Value unflatten(std::span<const Leaf> leaves, size_t skipped_keys, Arena& arena,
                const TensorValue& tensor_value);

}  // namespace reshard
