#include "containers/torch/load.h"

#include <algorithm>

#include "base/text.h"
#include "containers/binary.h"
#include "containers/pickle/pickle.h"
#include "containers/zip/format.h"
#include "containers/zip/reader.h"

namespace reshard {
namespace {

constexpr std::string_view kLegacyMagic = "\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
/// The same number in pickle protocol 1.
constexpr std::string_view kLegacyMagicAsText = "L119547037146038801333356L\n";
constexpr int64_t kSniffedBytes = 32;

Error big_endian(const Source& source) {
  return unsupported("{}: it was saved on a big-endian machine", source.name())
      .with_hint("load and save it once with PyTorch on this machine");
}

Document load_zip(const SourcePtr& source, std::string head) {
  const ZipReader archive(source, std::move(head));
  // Files get renamed, so the folder's name is whatever the records have.
  const auto pickle_record = std::ranges::find_if(archive.records(), [](const ZipRecord& record) {
    return record.name.ends_with("/data.pkl") && std::ranges::count(record.name, '/') == 1;
  });
  if (pickle_record == archive.records().end()) {
    throw Malformed("a zip archive, but not from torch.save: it has no data.pkl");
  }
  const std::string folder = pickle_record->name.substr(0, pickle_record->name.find('/') + 1);
  if (archive.find(folder + "constants.pkl") != nullptr) {
    throw unsupported("{}: a TorchScript program, not a checkpoint", source->name())
        .with_hint("save torch.jit.load(file).state_dict() instead");
  }
  if (const ZipRecord* order = archive.find(folder + "byteorder")) {
    if (archive.read(*order, kSniffedBytes) != "little") throw big_endian(*source);
  }

  auto arena = std::make_shared<Arena>();
  StorageTable storages(*arena);
  const std::string bytes = archive.read(*pickle_record, kLargestPickle);
  std::string_view rest = bytes;
  const Value root = unpickle(rest, *arena, std::ref(storages));
  for (const auto& [key, entry] : storages.by_key()) {
    const std::string name = formatted("{}data/{}", folder, key);
    const ZipRecord* record = archive.find(name);
    if (record == nullptr) throw Malformed("the storage {} is missing", name);
    if (entry.is_readable && record->size_bytes != entry.size_bytes) {
      throw Malformed("the storage {} should have {} bytes, but has {}", name, entry.size_bytes,
                      record->size_bytes);
    }
    StorageTable::attach(entry, archive.open(*record));
  }
  return {std::move(arena), root};
}

Document load_legacy_from(const SourcePtr& source, std::string_view head) {
  auto arena = std::make_shared<Arena>();
  StorageTable storages(*arena);
  std::string_view rest = head;
  unpickle(rest, *arena);  // The magic number.
  unpickle(rest, *arena);  // The version.
  if (!unpickle(rest, *arena).at("little_endian").boolean()) throw big_endian(*source);
  const Value root = unpickle(rest, *arena, std::ref(storages));
  const Value keys = unpickle(rest, *arena);

  auto offset = static_cast<int64_t>(head.size() - rest.size());
  for (const Value key : keys.items()) {
    const auto found = storages.by_key().find(key.text());
    if (found == storages.by_key().end()) throw Malformed("the storage {} is unused", key.text());
    const StorageTable::Entry& entry = found->second;
    const auto count = field_at<int64_t>(source->read(offset, sizeof(int64_t)), 0);
    if (count != entry.size_bytes / entry.width) {
      throw Malformed("the storage {} should have {} elements, but has {}", key.text(),
                      entry.size_bytes / entry.width, count);
    }
    offset += sizeof(int64_t);
    StorageTable::attach(
        entry, range_of(source, offset, entry.size_bytes, formatted("storage {}", key.text())));
    offset += entry.size_bytes;
  }
  for (const auto& [key, entry] : storages.by_key()) {
    if (!entry.storage.storage().source) throw Malformed("the storage {} is missing", key);
  }
  return {std::move(arena), root};
}

/// Nothing says how long the pickles are, so longer and longer heads of the file are tried.
Document load_legacy(const SourcePtr& source) {
  const int64_t most = std::min(source->size_bytes(), kLargestPickle);
  for (int64_t size = int64_t{256} << 10;; size *= 4) {
    try {
      return load_legacy_from(source, source->read(0, std::min(size, most)));
    } catch (const PickleCutShort&) {
      if (size >= most) throw;
    }
  }
}

bool starts_like_legacy(std::string_view head) {
  return (head.starts_with('\x80') && contains(head.substr(0, kSniffedBytes), kLegacyMagic)) ||
         head.starts_with(kLegacyMagicAsText);
}

}  // namespace

bool starts_like_torch_save(std::string_view head) {
  return head.starts_with(zip::kLocalMagic) || starts_like_legacy(head);
}

Document load_torch(const SourcePtr& source) {
  return reading(source->name(), [&] {
    std::string head = ZipReader::head_of(*source);
    if (!starts_like_torch_save(head)) throw Malformed("it does not start as torch.save data do");
    return starts_like_legacy(head) ? load_legacy(source) : load_zip(source, std::move(head));
  });
}

Value StorageTable::operator()(Value id) {
  // The legacy container also keeps the source code of module classes this way.
  if (id.at(0).is_string("module")) return id.at(1);
  if (id.items().size() > 5 && !id.at(5).is_none()) {
    throw Malformed("it has a view of a storage, which only torch before 0.4 wrote");
  }
  const std::string_view key = id.at(2).text();
  if (const auto known = entries_.find(key); known != entries_.end()) return known->second.storage;

  const std::string_view class_name = id.at(1).type_name();
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::storage_class, class_name);
  const bool is_untyped = class_name.ends_with("UntypedStorage");
  const int64_t quantized_width = class_name == "QInt32Storage" ? 4 : 1;
  Entry entry{.storage = arena_.storage(dtype.value_or(DType::kUInt8), is_untyped),
              .width = dtype ? width_of(*dtype) : quantized_width,
              .is_readable = dtype || is_untyped};
  entry.size_bytes = checked_numel({id.at(4).integer()}) * entry.width;
  return entries_.emplace(key, entry).first->second.storage;
}

void StorageTable::attach(const Entry& entry, SourcePtr source) {
  Storage& storage = entry.storage.storage();
  if (entry.is_readable) {
    storage.elements = Tensor::dense(source, storage.dtype, {entry.size_bytes / entry.width});
  }
  storage.source = std::move(source);
}

}  // namespace reshard
