#include "containers/dcp/write.h"

#include <algorithm>
#include <map>
#include <set>

#include "containers/dcp/write_metadata.h"
#include "containers/torch/save.h"

namespace reshard {
namespace {

using Texts = std::vector<std::string>;

Texts texts_of(const KeyPath& path, size_t count) {
  Texts texts;
  for (const Key& key : std::span(path).first(count)) texts.push_back(key.text);
  return texts;
}

/// A value, or one chunk of a tensor.
struct Item {
  const Leaf* leaf = nullptr;
  size_t entry = 0;
  Box box;
};

void append_item(Layout& layout, const Item& item) {
  if (const Tensor* tensor = item.leaf->tensor()) {
    append_dcp_item(layout, tensor->slice(item.box), dotted(item.leaf->path));
    return;
  }
  const Document value = item.leaf->value();
  TorchSaver().append_to(layout, value.root);
}

/// The metadata need all offsets long before a file is laid out.
class ItemSizes {
 public:
  int64_t of(const Item& item) {
    const Tensor* tensor = item.leaf->tensor();
    if (tensor == nullptr || tensor->problem() != nullptr) return measure(item);
    int64_t& known = by_type_[{tensor->dtype(), item.box.shape}];
    if (known == 0) known = measure(item);
    return known;
  }

 private:
  static int64_t measure(const Item& item) {
    Layout layout;
    append_item(layout, item);
    return layout.size_bytes();
  }

  std::map<std::pair<DType, Dims>, int64_t> by_type_;
};

/// The items of each rank that has any. What cannot be cut goes to the first.
std::map<int64_t, std::vector<Item>> deal(const StateDict& leaves, int64_t ranks) {
  std::map<int64_t, std::vector<Item>> items;
  for (size_t entry = 0; entry < leaves.size(); ++entry) {
    const Tensor* tensor = leaves[entry].tensor();
    const Box whole = Box::whole(tensor != nullptr ? tensor->shape() : Dims());
    if (whole.rank() == 0 || whole.is_empty()) {
      items[0].push_back({&leaves[entry], entry, whole});
      continue;
    }
    for (int64_t rank = 0; rank < ranks; ++rank) {
      Box box = whole.chunk(0, ranks, rank);
      if (box.is_empty()) break;
      items[rank].push_back({&leaves[entry], entry, std::move(box)});
    }
  }
  return items;
}

DcpMetadata entries_for(const StateDict& leaves) {
  DcpMetadata metadata;
  std::set<std::string> keys;
  for (const Leaf& leaf : leaves) {
    DcpMetadata::Entry& entry =
        metadata.entries.emplace_back(DcpMetadata::Entry{dotted(leaf.path), leaf.path});
    if (!keys.insert(entry.key).second) {
      throw ambiguous("two things would be saved under the key '{}'", entry.key)
          .with_hint(
              message("leave one out with {} or {}", option::kExclude, option::kOptimizer(false)));
    }
    if (const Tensor* tensor = leaf.tensor()) {
      entry.dtype = tensor->dtype();
      entry.shape = tensor->shape();
    }
  }
  return metadata;
}

}  // namespace

StateDict with_plain_containers_whole(const StateDict& leaves) {
  std::set<Texts> hold_tensors;
  for (const Leaf& leaf : leaves) {
    for (size_t depth = 1; leaf.tensor() != nullptr && depth < leaf.path.size(); ++depth) {
      hold_tensors.insert(texts_of(leaf.path, depth));
    }
  }
  StateDict result;
  std::map<Texts, std::shared_ptr<StateDict>> containers;
  for (const Leaf& leaf : leaves) {
    size_t depth = 1;
    while (depth < leaf.path.size() && hold_tensors.contains(texts_of(leaf.path, depth))) ++depth;
    if (depth >= leaf.path.size()) {
      result.push_back(leaf);
      continue;
    }
    std::shared_ptr<StateDict>& members = containers[texts_of(leaf.path, depth)];
    if (!members) {
      members = std::make_shared<StateDict>();
      const auto path = std::span(leaf.path).first(depth);
      result.push_back({{path.begin(), path.end()}, [members, depth] {
                          auto arena = std::make_shared<Arena>();
                          const Value root = unflatten(*members, depth, *arena, nullptr);
                          return Document{std::move(arena), root};
                        }});
    }
    members->push_back(leaf);
  }
  return result;
}

void append_dcp_item(Layout& layout, const Tensor& tensor, std::string_view name) {
  TorchSaver saver;
  saver.append_to(layout, saver.value_of(tensor, name));
}

std::vector<Output> plan_dcp(const StateDict& leaves, int64_t ranks, const std::string& prefix) {
  const auto saved = std::make_shared<const StateDict>(leaves);
  DcpMetadata metadata = entries_for(*saved);
  std::vector<Output> outputs;
  ItemSizes sizes;
  for (auto& [rank, items] : deal(*saved, ranks)) {
    int64_t offset = 0;
    for (const Item& item : items) {
      const int64_t size_bytes = sizes.of(item);
      metadata.entries[item.entry].chunks.add(item.box,
                                              {metadata.files.size(), offset, size_bytes});
      offset = checked_add(offset, size_bytes);
    }
    metadata.files.push_back({formatted("__{}_0.distcp", rank)});
    outputs.push_back({prefix + metadata.files.back().name, offset,
                       [keep_alive = saved, own_items = std::move(items)] {
                         Layout layout;
                         for (const Item& item : own_items) append_item(layout, item);
                         return layout;
                       }});
  }
  outputs.push_back(Output::of_text(prefix + ".metadata", pickle_dcp_metadata(metadata)));
  return outputs;
}

}  // namespace reshard
