#include "containers/dcp/metadata.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "base/worker_pool.h"
#include "containers/pickle/pickle.h"
#include "containers/torch/rebuild.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

using Names = std::array<std::string_view, 2>;

constexpr Names kChunkFields{"offsets", "sizes"};
constexpr Names kIndexFields{"fqn", "offset"};
constexpr auto kPlaceFields =
    std::to_array<std::string_view>({"relative_path", "offset", "length", "transform_descriptors"});
constexpr RecordClass kChunk{"ChunkStorageMetadata", kChunkFields};
constexpr RecordClass kIndex{"MetadataIndex", kIndexFields};
constexpr RecordClass kPlace{"_StorageInfo", kPlaceFields};

constexpr RecordField kItemKey(kIndex, "fqn");
constexpr RecordField kItemOrigin(kIndex, "offset");
constexpr RecordField kItemFile(kPlace, "relative_path");
constexpr RecordField kItemOffset(kPlace, "offset");
constexpr RecordField kItemLength(kPlace, "length");
constexpr RecordField kItemTransforms(kPlace, "transform_descriptors");
constexpr RecordField kChunkOrigin(kChunk, "offsets");
constexpr RecordField kChunkShape(kChunk, "sizes");

// A pickle can refer to one long value from many places, at two bytes each. So all that is read
// once for each entry or chunk has a limit on its length.

void require_short_name(size_t bytes) {
  constexpr size_t kLongestName = 4096;
  if (bytes > kLongestName)
    throw Malformed("a name is longer than the limit of {} bytes", kLongestName);
}

/// Entries could share one list of chunks. A chunk of its own takes far more than eight bytes.
void require_own_chunks(Value root, int64_t file_bytes) {
  int64_t chunks = 0;
  for (const Pair& entry : root.at("state_dict_metadata").pairs()) {
    if (const Value listed = entry.value.get("chunks"); listed.is_sequence())
      chunks += std::ssize(listed.items());
  }
  if (chunks > file_bytes / 8) throw Malformed("its chunks repeat each other beyond any real use");
}

/// The numbers in a torch.Size or a plain sequence. None has no numbers.
std::span<const Value> numbers_in(Value size) {
  if (size.is_none()) return {};
  const bool is_torch_size = size.is(Value::Kind::kObject) && size.type_name() == "Size";
  const std::span<const Value> numbers =
      (is_torch_size ? size.object().arguments.at(0) : size).items();
  if (numbers.size() > kMaxRank)
    throw Malformed("a tensor has more than the limit of {} axes", kMaxRank);
  return numbers;
}

void assign(Dims& dims, std::span<const Value> numbers) {
  dims.resize(numbers.size());
  std::ranges::transform(numbers, dims.begin(), &Value::integer);
}

bool comes_before(std::span<const Value> left, std::span<const Value> right) {
  return std::ranges::lexicographical_compare(left, right, {}, &Value::integer, &Value::integer);
}

KeyPath key_path_of(Value keys) {
  constexpr size_t kDeepestNesting = 64;
  KeyPath path;
  if (keys.items().empty() || keys.items().size() > kDeepestNesting) {
    throw Malformed("a key has a path of {} parts", keys.items().size());
  }
  size_t bytes = 0;
  for (const Value key : keys.items()) {
    path.push_back(key.is(Value::Kind::kInteger)
                       ? Key{std::to_string(key.integer()), Key::Kind::kListPosition}
                       : Key{std::string(key.text())});
    require_short_name(bytes += path.back().text.size());
  }
  return path;
}

class Parser {
 public:
  Parser(const Location& path, std::vector<Error>* gaps) : path_(path), gaps_(gaps) {}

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
      require_short_name(key.text().size());
      const auto position = positions_.find(key.text());
      if (position != positions_.end()) result_.entries[position->second].path = key_path_of(keys);
    }
    stored_.resize(entries.size());
    const std::span<const Pair> items = root.at("storage_data").pairs();
    // Most entries have about as many items as the others.
    for (std::vector<Stored>& of_entry : stored_) of_entry.reserve(items.size() / stored_.size());
    for (const Pair& item : items) add_item(item);
    fill_all(entries);
    std::erase_if(result_.entries, [](const auto& entry) { return entry.path.empty(); });
    return std::move(result_);
  }

 private:
  /// A pair of `storage_data`, and the number of its file.
  struct Stored {
    const Pair* item = nullptr;
    uint32_t file = 0;
    bool is_zstd = false;

    std::span<const Value> origin() const { return numbers_in(kItemOrigin.get(item->key)); }
    ItemPlace place() const {
      return {file, is_zstd, kItemOffset.at(item->value).integer(),
              kItemLength.at(item->value).integer()};
    }
  };

  void add_item(const Pair& item) {
    const std::optional<size_t> position = position_of(kItemKey.at(item.key).text());
    if (!position) return;
    const Stored stored{&item, static_cast<uint32_t>(file_called(kItemFile.at(item.value).text())),
                        is_zstd(kItemTransforms.get(item.value))};
    const ItemPlace place = stored.place();
    if (place.offset < 0 || place.size_bytes < 0) throw Malformed("an item has a negative extent");
    int64_t& least_bytes = result_.files[place.file].least_bytes;
    least_bytes = std::max(least_bytes, checked_add(place.offset, place.size_bytes));
    stored_[*position].push_back(stored);
  }

  /// Finds an entry by its key. The next one is tried first, since ranks list their items in order.
  std::optional<size_t> position_of(std::string_view key) {
    require_short_name(key.size());
    if (next_position_ >= result_.entries.size() || result_.entries[next_position_].key != key) {
      const auto found = positions_.find(key);
      if (found == positions_.end()) return std::nullopt;
      next_position_ = found->second;
    }
    return next_position_++;
  }

  size_t file_called(std::string_view name) {
    require_short_name(name.size());
    if (!result_.files.empty() && result_.files.back().name == name)
      return result_.files.size() - 1;
    const auto [file, is_new] = file_numbers_.try_emplace(name, result_.files.size());
    if (is_new) result_.files.push_back({std::string(name)});
    return file->second;
  }

  bool is_zstd(Value transforms) const {
    if (transforms.is_none() || transforms.items().empty()) return false;
    for (size_t i = 0; i < transforms.items().size(); ++i) {
      if (i > 0 || !transforms.at(i).is_string("stream.zstd/1")) {
        throw unsupported("{}: items are transformed by '{}', and only stream.zstd/1 is read",
                          path_, transforms.at(i).text());
      }
    }
    return true;
  }

  void fill_all(std::span<const Pair> entries) {
    std::vector<std::optional<Error>> errors(entries.size());
    const auto fill_one = [&](int64_t i, int /*worker*/) {
      try {
        reading(formatted("{}: '{}'", path_, result_.entries[i].key),
                [&] { fill(result_.entries[i], entries[i].value, std::move(stored_[i])); });
      } catch (const Error& error) {
        errors[i] = error;
        result_.entries[i] = {};
      }
    };
    // Where each rank has metadata of its own, those files are read side by side already.
    if (result_.files.size() > 1) {
      WorkerPool(path_.context()).run({std::ssize(entries), fill_one});
    } else {
      for (int64_t i = 0; i < std::ssize(entries); ++i) fill_one(i, 0);
    }
    for (const std::optional<Error>& error : errors) {
      if (!error) continue;
      if (gaps_ == nullptr) throw Error(*error);
      gaps_->push_back(*error);
    }
  }

  static void fill(DcpMetadata::Entry& entry, Value description, std::vector<Stored> stored) {
    if (description.type_name() == "BytesStorageMetadata") {
      if (stored.empty()) throw Malformed("no file is given for it");
      entry.chunks.add({}, stored[0].place());
      return;
    }
    const Value properties = description.at("properties");
    const std::optional<Value> dtype = properties.find("dtype");
    entry.dtype = dtype_of(dtype ? *dtype : properties.object().state.at(0));
    entry.shape = mapped(numbers_in(description.at("size")), &Value::integer);
    checked_numel(entry.shape);

    if (!std::ranges::is_sorted(stored, comes_before, &Stored::origin))
      std::ranges::sort(stored, comes_before, &Stored::origin);
    entry.chunks.reserve(stored.size(), entry.shape.size());
    Box box;
    for (const Value chunk : description.at("chunks").items()) {
      const std::span<const Value> origin = numbers_in(kChunkOrigin.at(chunk));
      assign(box.origin, origin);
      assign(box.shape, numbers_in(kChunkShape.at(chunk)));
      if (box.is_empty()) continue;
      if (!box.fits_in(entry.shape)) {
        throw Malformed("a chunk of {} at {} lies outside its shape {}", to_string(box.shape),
                        to_string(box.origin), to_string(entry.shape));
      }
      const Stored* item = find(stored, origin, /*guess=*/entry.chunks.size());
      if (item == nullptr)
        throw Malformed("there is a gap: no file is given for its chunk {}", to_string(box));
      entry.chunks.add(box, item->place());
    }
  }

  static const Stored* find(std::span<const Stored> sorted, std::span<const Value> origin,
                            size_t guess) {
    const auto matches = [&](size_t i) {
      return i < sorted.size() &&
             std::ranges::equal(sorted[i].origin(), origin, {}, &Value::integer, &Value::integer);
    };
    if (!matches(guess) || matches(guess - 1))
      guess =
          std::ranges::lower_bound(sorted, origin, comes_before, &Stored::origin) - sorted.begin();
    return matches(guess) ? &sorted[guess] : nullptr;
  }

  const Location& path_;
  std::vector<Error>* gaps_;
  DcpMetadata result_;
  std::unordered_map<std::string_view, size_t> positions_;
  std::unordered_map<std::string_view, size_t> file_numbers_;
  std::vector<std::vector<Stored>> stored_;
  size_t next_position_ = 0;
};

Value unpickle_file(const Location& path, Arena& arena) {
  constexpr int64_t kPickleWindowBytes = int64_t{4} << 20;
  const SourcePtr file = open_file(path, kLargestPickle);
  // A pickle refers back to earlier places, and in a remote file each would cost a request.
  const int64_t window_bytes = file->is_remote() ? file->size_bytes() : kPickleWindowBytes;
  const Value root =
      unpickle_records(*file, window_bytes, arena, std::array{kChunk, kIndex, kPlace});
  require_own_chunks(root, file->size_bytes());
  return root;
}

}  // namespace

DcpMetadata::Chunk DcpMetadata::Chunks::operator[](size_t i) const {
  return {{{origin(i).begin(), origin(i).end()}, {shape(i).begin(), shape(i).end()}}, place(i)};
}

void DcpMetadata::Chunks::add(const Box& box, const ItemPlace& place) {
  rank_ = box.rank();
  boxes_.insert(boxes_.end(), box.origin.begin(), box.origin.end());
  boxes_.insert(boxes_.end(), box.shape.begin(), box.shape.end());
  places_.push_back(place);
}

void DcpMetadata::Chunks::reserve(size_t count, size_t rank) {
  boxes_.reserve(2 * count * rank);
  places_.reserve(count);
}

DcpMetadata read_dcp_metadata(const Location& path, std::vector<Error>* gaps) {
  return reading(path, [&] {
    Arena arena;
    DcpMetadata metadata = Parser(path, gaps).parse(unpickle_file(path, arena));
    metadata.globals = global_names(arena);
    return metadata;
  });
}

}  // namespace reshard
