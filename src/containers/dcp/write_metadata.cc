// Pickles the .metadata file of a DCP.
#include <map>

#include "base/text.h"
#include "containers/dcp/metadata.h"
#include "containers/pickle/pickle.h"

namespace reshard {
namespace {

constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";
constexpr std::string_view kFileSystemModule = "torch.distributed.checkpoint.filesystem";
constexpr std::string_view kShardedModule = "torch.distributed._shard.sharded_tensor.metadata";

using Fields = std::initializer_list<std::pair<std::string_view, Value>>;

/// Builds the Metadata object. Equal names and sizes are made once, so the memo can share them.
class Builder {
 public:
  explicit Builder(const DcpMetadata& metadata) : metadata_(metadata) {}

  Value build() {
    const Value entries = arena_.dict();
    const Value paths = arena_.dict();
    for (const DcpMetadata::Entry& entry : metadata_.entries) {
      arena_.insert(entries, text(entry.key),
                    entry.dtype ? add_tensor(entry, *entry.dtype) : add_value(entry));
      arena_.insert(paths, text(entry.key), path_of(entry));
    }
    return instance(
        kMetadataModule, "Metadata",
        {{"state_dict_metadata", entries}, {"planner_data", paths}, {"storage_data", places_}});
  }

 private:
  Value add_tensor(const DcpMetadata::Entry& entry, DType dtype) {
    const Value chunks = arena_.list();
    for (size_t i = 0; i < entry.chunks.size(); ++i) {
      const auto [box, place] = entry.chunks[i];
      add_place({{"fqn", text(entry.key)},
                 {"index", arena_.integer(std::ssize(chunks.items()))},
                 {"offset", size(box.origin)}},
                place);
      arena_.append(chunks, instance(kMetadataModule, "ChunkStorageMetadata",
                                     {{"offsets", size(box.origin)}, {"sizes", size(box.shape)}}));
    }
    return instance(
        kMetadataModule, "TensorStorageMetadata",
        {{"properties", properties(dtype)}, {"size", size(entry.shape)}, {"chunks", chunks}});
  }

  Value add_value(const DcpMetadata::Entry& entry) {
    add_place({{"fqn", text(entry.key)}, {"index", {}}}, entry.chunks.place(0));
    return blank(kMetadataModule, "BytesStorageMetadata");
  }

  void add_place(Fields index, const ItemPlace& place) {
    arena_.insert(places_, instance(kMetadataModule, "MetadataIndex", index),
                  instance(kFileSystemModule, "_StorageInfo",
                           {{"relative_path", text(metadata_.files[place.file].name)},
                            {"offset", arena_.integer(place.offset)},
                            {"length", arena_.integer(place.size_bytes)}}));
  }

  Value properties(DType dtype) {
    const Value object = blank(kShardedModule, "TensorProperties");
    const Value layout =
        arena_.call(global("torch.serialization", "_get_layout"), {text("torch.strided")});
    const Value contiguous =
        arena_.call(global(kShardedModule, "MEM_FORMAT_ENCODING"), {arena_.integer(0)});
    Arena::set_state(object, arena_.tuple({global("torch", name_of(dtype)), layout,
                                           /*requires_grad=*/Arena::boolean(false), contiguous,
                                           /*pin_memory=*/Arena::boolean(false)}));
    return object;
  }

  Value path_of(const DcpMetadata::Entry& entry) {
    std::vector<Value> keys;
    for (const Key& key : entry.path) {
      keys.push_back(key.kind == Key::Kind::kListPosition
                         ? arena_.integer(parse_count(key.text).value_or(0))
                         : text(key.text));
    }
    return arena_.tuple(keys);
  }

  Value blank(std::string_view module_name, std::string_view name) {
    return arena_.object(Object::Made::kByNew, global(module_name, name), arena_.tuple({}));
  }
  Value instance(std::string_view module_name, std::string_view name, Fields fields) {
    const Value object = blank(module_name, name);
    std::vector<Value> keys_and_values;
    for (const auto& [key, value] : fields)
      keys_and_values.insert(keys_and_values.end(), {text(key), value});
    Arena::set_state(object, arena_.dict());
    arena_.extend(object.object().state, keys_and_values);
    return object;
  }
  Value text(std::string_view content) {
    Value& known = texts_[content];
    if (known.is_none()) known = arena_.string(content);
    return known;
  }
  Value global(std::string_view module_name, std::string_view name) {
    Value& known = globals_[name];
    if (known.is_none()) known = arena_.global(module_name, name);
    return known;
  }
  Value size(const Dims& dims) {
    Value& known = sizes_[dims];
    if (known.is_none())
      known = arena_.call(global("torch", "Size"), {arena_.integers(dims, Value::Kind::kTuple)});
    return known;
  }

  const DcpMetadata& metadata_;
  Arena arena_;
  Value places_ = arena_.dict();
  std::map<std::string_view, Value> texts_;
  std::map<std::string_view, Value> globals_;
  std::map<Dims, Value> sizes_;
};

}  // namespace

std::string pickle_dcp_metadata(const DcpMetadata& metadata) {
  Builder builder(metadata);
  return pickle(builder.build());
}

}  // namespace reshard
