// Pickles the .metadata file of a DCP. It writes opcodes directly, since a tree of values for a
// million chunks would take a gigabyte.
#include <unordered_map>

#include "base/text.h"
#include "containers/dcp/metadata.h"
#include "containers/pickle/writer.h"

namespace reshard {
namespace {

constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";
constexpr std::string_view kFileSystemModule = "torch.distributed.checkpoint.filesystem";
constexpr std::string_view kShardedModule = "torch.distributed._shard.sharded_tensor.metadata";

class MetadataPickler {
 public:
  explicit MetadataPickler(const DcpMetadata& metadata) : metadata_(metadata) {}

  std::string run() && {
    instance(kMetadataModule, "Metadata", [&] {
      dict_field("state_dict_metadata", &MetadataPickler::add_description);
      dict_field("planner_data", &MetadataPickler::add_path);
      dict_field("storage_data", &MetadataPickler::add_places);
    });
    return std::move(out_).finish();
  }

 private:
  using enum Opcode;
  using Entry = DcpMetadata::Entry;

  /// Writes a field whose value is a dict, to which `add_pairs` adds for each entry.
  void dict_field(std::string_view name, void (MetadataPickler::*add_pairs)(const Entry&)) {
    text(name);
    out_.emit(kEmptyDict, kMark);
    for (const Entry& entry : metadata_.entries) (this->*add_pairs)(entry);
    out_.emit(kSetItems);
  }

  void add_description(const Entry& entry) {
    text(entry.key);
    if (!entry.dtype) return blank(kMetadataModule, "BytesStorageMetadata");
    instance(kMetadataModule, "TensorStorageMetadata", [&, dtype = *entry.dtype] {
      text("properties");
      properties(dtype);
      size_field("size", entry.shape);
      text("chunks");
      out_.emit(kEmptyList, kMark);
      for (size_t i = 0; i < entry.chunks.size(); ++i) {
        instance(kMetadataModule, "ChunkStorageMetadata", [&] {
          size_field("offsets", entry.chunks.origin(i));
          size_field("sizes", entry.chunks.shape(i));
        });
      }
      out_.emit(kAppends);
    });
  }

  void add_path(const Entry& entry) {
    text(entry.key);
    out_.emit(kMark);
    for (const Key& key : entry.path) {
      key.kind == Key::Kind::kListPosition ? out_.integer(parse_count(key.text).value_or(0))
                                           : text(key.text);
    }
    out_.emit(kTuple);
  }

  void add_places(const Entry& entry) {
    for (size_t i = 0; i < entry.chunks.size(); ++i) {
      instance(kMetadataModule, "MetadataIndex", [&] {
        text_field("fqn", entry.key);
        if (entry.dtype) {
          integer_field("index", static_cast<int64_t>(i));
          size_field("offset", entry.chunks.origin(i));
        } else {
          text("index");
          out_.emit(kNone);
        }
      });
      const ItemPlace& place = entry.chunks.place(i);
      instance(kFileSystemModule, "_StorageInfo", [&] {
        text_field("relative_path", metadata_.files[place.file].name);
        integer_field("offset", place.offset);
        integer_field("length", place.size_bytes);
      });
    }
  }

  /// Its state is the dtype, the layout, requires_grad, the memory format and pin_memory.
  void properties(DType dtype) {
    blank(kShardedModule, "TensorProperties");
    out_.emit(kMark);
    global("torch", name_of(dtype));
    global("torch.serialization", "_get_layout");
    text("torch.strided");
    out_.emit(kTuple1, kReduce, kNewFalse);
    global(kShardedModule, "MEM_FORMAT_ENCODING");
    out_.integer(0);
    out_.emit(kTuple1, kReduce, kNewFalse, kTuple, kBuild);
  }

  void blank(std::string_view module_name, std::string_view name) {
    global(module_name, name);
    out_.emit(kEmptyTuple, kNewObj);
  }
  template <typename WriteFields>
  void instance(std::string_view module_name, std::string_view name,
                const WriteFields& write_fields) {
    blank(module_name, name);
    out_.emit(Opcode::kEmptyDict, Opcode::kMark);
    write_fields();
    out_.emit(Opcode::kSetItems, Opcode::kBuild);
  }

  void text_field(std::string_view name, std::string_view value) {
    text(name);
    text(value);
  }
  void integer_field(std::string_view name, int64_t value) {
    text(name);
    out_.integer(value);
  }
  void size_field(std::string_view name, std::span<const int64_t> dims) {
    text(name);
    global("torch", "Size");
    out_.emit(kMark);
    for (const int64_t number : dims) out_.integer(number);
    out_.emit(kTuple, kTuple1, kReduce);
  }

  void text(std::string_view content) {
    const auto [known, is_new] = texts_.try_emplace(content);
    if (!is_new) return out_.recall(known->second);
    out_.string(content);
    known->second = out_.memoize();
  }
  void global(std::string_view module_name, std::string_view name) {
    const auto [known, is_new] = globals_.try_emplace(name);
    if (!is_new) return out_.recall(known->second);
    out_.global(module_name, name);
    known->second = out_.memoize();
  }

  const DcpMetadata& metadata_;
  PickleWriter out_;
  /// The memo index of each string and global that has been written.
  std::unordered_map<std::string_view, size_t> texts_;
  std::unordered_map<std::string_view, size_t> globals_;
};

}  // namespace

std::string pickle_dcp_metadata(const DcpMetadata& metadata) {
  return MetadataPickler(metadata).run();
}

}  // namespace reshard
