#include "core/state_dict.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"

namespace reshard {
namespace {

class Unflattener {
 public:
  Unflattener(Arena& arena, const TensorValue& tensor_value)
      : arena_(arena), tensor_value_(tensor_value) {}

  /// Builds the subtree for `leaves`, which agree in their first `depth` keys.
  Value build(const std::vector<const Leaf*>& leaves, size_t depth) {
    if (leaves.size() == 1 && leaves[0]->path.size() == depth) return value_of(*leaves[0]);
    std::vector<std::vector<const Leaf*>> children = by_key(leaves, depth);
    const auto key_of = [&](const auto& child) -> const Key& { return child[0]->path[depth]; };
    if (!children.empty() && key_of(children[0]).kind == Key::Kind::kListPosition) {
      std::ranges::sort(children, natural_less, [&](const auto& c) { return key_of(c).text; });
      const Value list = arena_.list();
      for (const auto& child : children) {
        pad(list, parse_count(key_of(child).text).value_or(0));
        arena_.append(list, build(child, depth + 1));
      }
      return list;
    }
    const Value dict = arena_.dict();
    for (const auto& child : children) {
      arena_.insert(dict, key_value(key_of(child)), build(child, depth + 1));
    }
    return dict;
  }

 private:
  static std::vector<std::vector<const Leaf*>> by_key(const std::vector<const Leaf*>& leaves,
                                                      size_t depth) {
    std::vector<std::vector<const Leaf*>> children;
    std::unordered_map<std::string_view, size_t> positions;
    for (const Leaf* leaf : leaves) {
      if (leaf->path.size() <= depth) throw Malformed("'{}' is saved twice", dotted(leaf->path));
      const auto [position, is_new] = positions.emplace(leaf->path[depth].text, children.size());
      if (is_new) children.emplace_back();
      children[position->second].push_back(leaf);
    }
    return children;
  }

  /// Flattening loses empty dicts, and DCP fills their places in a list with None.
  void pad(Value list, int64_t size) {
    constexpr int64_t kLongestGap = 1 << 16;
    if (size - std::ssize(list.items()) > kLongestGap) {
      throw Malformed("a list has nothing before position {}", size);
    }
    while (std::ssize(list.items()) < size) arena_.append(list, Value());
  }

  Value key_value(const Key& key) {
    return key.kind == Key::Kind::kInteger ? arena_.integer(std::stoll(key.text))
                                           : arena_.string(key.text);
  }

  Value value_of(const Leaf& leaf) {
    if (const Tensor* tensor = leaf.tensor()) return tensor_value_(*tensor, leaf.path);
    Document document = leaf.value();
    arena_.keep(std::move(document.arena));
    return document.root;
  }

  Arena& arena_;
  const TensorValue& tensor_value_;
};

}  // namespace

std::string dotted(const KeyPath& path, size_t first) {
  std::string text;
  for (size_t i = first; i < path.size(); ++i) text += (i == first ? "" : ".") + path[i].text;
  return text;
}

StateDict state_dict_of(std::span<const NamedTensor> tensors) {
  StateDict leaves;
  leaves.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) leaves.push_back({{{name}}, tensor});
  return leaves;
}

int64_t count_tensors(std::span<const Leaf> leaves) {
  return std::ranges::count_if(leaves, [](const Leaf& leaf) { return leaf.tensor() != nullptr; });
}

std::vector<std::string> top_keys(std::span<const Leaf> leaves) {
  std::vector<std::string> keys;
  std::unordered_set<std::string> seen;
  for (const Leaf& leaf : leaves) {
    if (leaf.path.empty()) continue;
    std::string key = leaf.path[0].text;
    if (leaf.path.size() > 1 && is_one_of(key, {"model", "state_dict", "module", "app"}))
      key += "." + leaf.path[1].text;
    if (seen.insert(key).second) keys.push_back(std::move(key));
  }
  return keys;
}

Value unflatten(std::span<const Leaf> leaves, size_t skipped_keys, Arena& arena,
                const TensorValue& tensor_value) {
  const auto all = mapped(leaves, [](const Leaf& leaf) { return &leaf; });
  return Unflattener(arena, tensor_value).build(all, skipped_keys);
}

}  // namespace reshard
