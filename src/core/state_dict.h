// A saved Python tree, flattened to its leaves. Every container is read into this.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "core/tensor.h"
#include "core/value.h"

namespace reshard {

struct Key {
  enum class Kind : uint8_t { kString, kInteger, kListPosition };

  std::string text;
  Kind kind = Kind::kString;

  bool operator==(const Key& other) const { return text == other.text; }
};

/// Only the path says where a prefix ends, since parameter names have dots of their own.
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
  /// Requires that it is no tensor.
  Document value() const { return std::get<ValueLoader>(content)(); }
};

using StateDict = std::vector<Leaf>;

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

StateDict state_dict_of(std::span<const NamedTensor> tensors);

int64_t count_tensors(std::span<const Leaf> leaves);

/// For messages: the first key of each path, once, and the second too where the first is a wrapper.
std::vector<std::string> top_keys(std::span<const Leaf> leaves);

/// Gives what stands for a tensor in a tree.
using TensorValue = std::function<Value(const Tensor&, const KeyPath&)>;

/// Rebuilds the nested dicts and lists, without the first `skipped_keys` of each path.
Value unflatten(std::span<const Leaf> leaves, size_t skipped_keys, Arena& arena,
                const TensorValue& tensor_value);

}  // namespace reshard
