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

/// Cuts the leaves into items, and lays out each rank's file. Tensors are cut by rows. Values,
/// scalars and empty tensors go to rank 0.
class DataFiles {
 public:
  /// Adds each item's place to `metadata`, which has an entry for each leaf.
  DataFiles(StateDict leaves, int64_t ranks, DcpMetadata& metadata)
      : leaves_(std::move(leaves)), ranks_(ranks) {
    for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) add(leaf, metadata.entries[leaf].chunks);
  }

  /// The ranks that have items come first, so there is no gap among their files.
  size_t count() const { return files_.size(); }
  int64_t size_bytes(size_t rank) const { return files_[rank].size_bytes; }

  Layout lay_out(size_t rank) const {
    Layout layout;
    for (const size_t i : files_[rank].leaves) {
      const Tensor* tensor = leaves_[i].tensor();
      if (tensor == nullptr) {
        append_value(layout, leaves_[i]);
        continue;
      }
      const Tensor chunk = tensor->slice(box_of(*tensor, rank));
      append_like(layout, zips_.at({chunk.dtype(), chunk.shape()}), chunk, dotted(leaves_[i].path));
    }
    return layout;
  }

 private:
  struct File {
    std::vector<uint32_t> leaves;
    int64_t size_bytes = 0;
  };

  static void append_value(Layout& layout, const Leaf& leaf) {
    const Document value = leaf.value();
    TorchSaver().append_to(layout, value.root);
  }

  /// Appends `zip`, the item of another tensor of this dtype and shape, with `chunk` in its place.
  static void append_like(Layout& layout, const Layout& zip, const Tensor& chunk,
                          const std::string& name) {
    const int64_t start = layout.size_bytes();
    for (const Entry& entry : zip.entries()) {
      const bool is_data = !entry.crc_fields.empty();
      const size_t added = is_data ? layout.append(chunk, name) : layout.append(entry.tensor, "");
      for (const int64_t field : entry.crc_fields) layout.add_crc_field(added, start + field);
    }
  }

  static bool is_cut(const Tensor& tensor) { return tensor.rank() > 0 && tensor.numel() > 0; }

  Box box_of(const Tensor& tensor, size_t rank) const {
    const Box whole = Box::whole(tensor.shape());
    return is_cut(tensor) ? whole.chunk(0, ranks_, static_cast<int64_t>(rank)) : whole;
  }

  void add(size_t leaf, DcpMetadata::Chunks& chunks) {
    const auto add_item = [&](size_t rank, const Box& box, int64_t size_bytes) {
      if (rank == files_.size()) files_.emplace_back();
      File& file = files_[rank];
      chunks.add(box, {.file = static_cast<uint32_t>(rank),
                       .offset = file.size_bytes,
                       .size_bytes = size_bytes});
      file.leaves.push_back(static_cast<uint32_t>(leaf));
      file.size_bytes = checked_add(file.size_bytes, size_bytes);
    };
    const Tensor* tensor = leaves_[leaf].tensor();
    if (tensor == nullptr) {
      Layout value;
      append_value(value, leaves_[leaf]);
      return add_item(0, {}, value.size_bytes());
    }
    if (const Error* problem = tensor->problem()) throw Error(*problem);
    const int64_t rows = is_cut(*tensor) ? tensor->shape()[0] : 1;
    const size_t holders = divide_up(rows, divide_up(rows, ranks_));
    chunks.reserve(holders, tensor->rank());
    for (size_t rank = 0; rank < holders; ++rank) {
      const Box box = box_of(*tensor, rank);
      const auto [zip, is_new] = zips_.try_emplace({tensor->dtype(), box.shape});
      if (is_new) append_dcp_item(zip->second, Tensor::zeros(tensor->dtype(), box.shape), "");
      add_item(rank, box, zip->second.size_bytes());
    }
  }

  StateDict leaves_;
  int64_t ranks_;
  std::vector<File> files_;
  /// Chunks of one dtype and shape have the same zip around them, so that is laid out once.
  std::map<std::pair<DType, Dims>, Layout> zips_;
};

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
  DcpMetadata metadata = entries_for(leaves);
  const auto files = std::make_shared<const DataFiles>(leaves, ranks, metadata);
  std::vector<Output> outputs;
  for (size_t rank = 0; rank < files->count(); ++rank) {
    metadata.files.push_back({formatted("__{}_0.distcp", rank)});
    outputs.push_back({prefix + metadata.files.back().name, files->size_bytes(rank),
                       [files, rank] { return files->lay_out(rank); }});
  }
  outputs.push_back(Output::of_text(prefix + ".metadata", pickle_dcp_metadata(metadata)));
  return outputs;
}

}  // namespace reshard
