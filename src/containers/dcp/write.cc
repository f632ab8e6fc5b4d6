#include "containers/dcp/write.h"

#include <map>

#include "containers/dcp/metadata.h"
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

Layout lay_out_items(std::span<const Item> items) {
  Layout layout;
  for (const Item& item : items) {
    if (const Tensor* tensor = item.leaf->tensor()) {
      append_dcp_item(layout, tensor->slice(item.box), dotted(item.leaf->path));
    } else {
      const Document value = item.leaf->value();
      TorchSaver().append_to(layout, value.root);
    }
  }
  return layout;
}

/// The items of each rank that has any. Values, scalars and empty tensors go to rank 0.
std::map<int64_t, std::vector<Item>> items_by_rank(const StateDict& leaves, int64_t ranks) {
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
  // The metadata need every offset before any file is laid out, so each item is measured now.
  // Chunks of one dtype and shape have the same size, and are measured once.
  std::map<std::pair<DType, Dims>, int64_t> known_sizes;
  const auto size_of = [&](const Item& item) {
    const Tensor* tensor = item.leaf->tensor();
    if (tensor == nullptr || tensor->problem() != nullptr)
      return lay_out_items({&item, 1}).size_bytes();
    int64_t& known = known_sizes[{tensor->dtype(), item.box.shape}];
    if (known == 0) known = lay_out_items({&item, 1}).size_bytes();
    return known;
  };
  for (auto& [rank, items] : items_by_rank(*saved, ranks)) {
    int64_t offset = 0;
    for (const Item& item : items) {
      const int64_t size_bytes = size_of(item);
      metadata.entries[item.entry].chunks.add(item.box,
                                              {metadata.files.size(), offset, size_bytes});
      offset = checked_add(offset, size_bytes);
    }
    metadata.files.push_back({formatted("__{}_0.distcp", rank)});
    outputs.push_back(
        {prefix + metadata.files.back().name, offset,
         [keep_alive = saved, own = std::move(items)] { return lay_out_items(own); }});
  }
  outputs.push_back(Output::of_text(prefix + ".metadata", pickle_dcp_metadata(metadata)));
  return outputs;
}

}  // namespace reshard
