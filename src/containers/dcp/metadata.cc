#include "containers/dcp/metadata.h"

#include <algorithm>
#include <unordered_map>

#include "containers/torch/rebuild.h"
#include "containers/unpickle.h"
#include "engine/input_file.h"

namespace reshard {
namespace {

KeyPath key_path_of(Value keys) {
  constexpr size_t kDeepestNesting = 64;
  KeyPath path;
  if (keys.items().empty() || keys.items().size() > kDeepestNesting) {
    throw Malformed("a key has a path of {} parts", keys.items().size());
  }
  for (const Value key : keys.items()) {
    path.push_back(key.is(Value::Kind::kInteger)
                       ? Key{std::to_string(key.integer()), Key::Kind::kListPosition}
                       : Key{std::string(key.text())});
  }
  return path;
}

class Parser {
 public:
  Parser(const fs::path& path, std::vector<Error>* gaps) : path_(path), gaps_(gaps) {}

  DcpMetadata parse(Value root) && {
    const std::span<const Pair> entries = root.at("state_dict_metadata").pairs();
    for (const Pair& entry : entries) {
      const std::string key(entry.key.text());
      if (!positions_.emplace(entry.key.text(), result_.entries.size()).second) {
        throw Malformed("'{}' is listed twice", key);
      }
      result_.entries.push_back({.key = key, .path = {{key}}});
    }
    for (const auto& [key, keys] : root.get("planner_data").fields()) {
      const auto position = positions_.find(key.text());
      if (position != positions_.end()) result_.entries[position->second].path = key_path_of(keys);
    }
    stored_.resize(entries.size());
    for (const auto& [index, info] : root.at("storage_data").pairs()) add_item(index, info);
    for (size_t i = 0; i < entries.size(); ++i) {
      try {
        reading(formatted("{}: '{}'", path_.string(), result_.entries[i].key),
                [&] { fill(result_.entries[i], entries[i].value, std::move(stored_[i])); });
      } catch (const Error& error) {
        if (gaps_ == nullptr) throw;
        gaps_->push_back(error);
        result_.entries[i] = {};
      }
    }
    std::erase_if(result_.entries, [](const auto& entry) { return entry.path.empty(); });
    return std::move(result_);
  }

 private:
  struct Stored {
    Dims origin;
    ItemPlace place;
  };

  void add_item(Value index, Value info) {
    const auto position = positions_.find(index.at("fqn").text());
    if (position == positions_.end()) return;
    const ItemPlace place{file_called(info.at("relative_path").text()), info.at("offset").integer(),
                          info.at("length").integer(), is_zstd(info.get("transform_descriptors"))};
    if (place.offset < 0 || place.size_bytes < 0) throw Malformed("an item has a negative extent");
    int64_t& least_bytes = result_.files[place.file].least_bytes;
    least_bytes = std::max(least_bytes, checked_add(place.offset, place.size_bytes));
    const Value origin = index.get("offset");
    stored_[position->second].push_back({origin.is_none() ? Dims() : origin.dims(), place});
  }

  size_t file_called(std::string_view name) {
    const auto [file, is_new] = file_numbers_.emplace(name, result_.files.size());
    if (is_new) result_.files.push_back({std::string(name)});
    return file->second;
  }

  bool is_zstd(Value transforms) const {
    if (transforms.is_none() || transforms.items().empty()) return false;
    for (size_t i = 0; i < transforms.items().size(); ++i) {
      if (i > 0 || !transforms.at(i).is_string("stream.zstd/1")) {
        throw unsupported("{}: items are transformed by '{}', and only stream.zstd/1 is read",
                          path_.string(), transforms.at(i).text());
      }
    }
    return true;
  }

  static void fill(DcpMetadata::Entry& entry, Value description, std::vector<Stored> stored) {
    if (description.type_name() == "BytesStorageMetadata") {
      if (stored.empty()) throw Malformed("no file is given for it");
      entry.chunks.push_back({{}, stored[0].place});
      return;
    }
    const Value properties = description.at("properties");
    const std::optional<Value> dtype = properties.find("dtype");
    entry.dtype = dtype_of(dtype ? *dtype : properties.object().state.at(0));
    entry.shape = description.at("size").dims();
    checked_numel(entry.shape);

    std::ranges::sort(stored, {}, &Stored::origin);
    for (const Value chunk : description.at("chunks").items()) {
      Box box{chunk.at("offsets").dims(), chunk.at("sizes").dims()};
      if (box.is_empty()) continue;
      if (!box.fits_in(entry.shape)) {
        throw Malformed("a chunk of {} at {} lies outside its shape {}", to_string(box.shape),
                        to_string(box.origin), to_string(entry.shape));
      }
      const auto item = std::ranges::lower_bound(stored, box.origin, {}, &Stored::origin);
      if (item == stored.end() || item->origin != box.origin) {
        throw Malformed("there is a gap: no file is given for its chunk {}", to_string(box));
      }
      entry.chunks.push_back({std::move(box), item->place});
    }
  }

  const fs::path& path_;
  std::vector<Error>* gaps_;
  DcpMetadata result_;
  std::unordered_map<std::string_view, size_t> positions_;
  std::unordered_map<std::string_view, size_t> file_numbers_;
  std::vector<std::vector<Stored>> stored_;
};

Value unpickle_file(const fs::path& path, Arena& arena) {
  const std::string bytes = read_file(path, kLargestPickle);
  std::string_view rest = bytes;
  return unpickle(rest, arena);
}

}  // namespace

DcpMetadata read_dcp_metadata(const fs::path& path, std::vector<Error>* gaps) {
  return reading(path.string(), [&] {
    Arena arena;
    DcpMetadata metadata = Parser(path, gaps).parse(unpickle_file(path, arena));
    metadata.globals = global_names(arena);
    return metadata;
  });
}

}  // namespace reshard
