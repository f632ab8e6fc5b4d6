// Fuzzes the fast path for a DCP's metadata against the plain unpickler.
#include <set>

#include "containers/dcp/metadata.h"
#include "containers/held_pieces.h"
#include "containers/pickle/records.h"
#include "fuzz/targets.h"

namespace reshard {
namespace {

constexpr auto kRecordFields = std::to_array<std::string_view>(
    {"offsets", "sizes", "fqn", "offset", "relative_path", "length", "transform_descriptors"});
constexpr auto kRecordClasses = std::to_array<RecordClass>({{"ChunkStorageMetadata", kRecordFields},
                                                            {"MetadataIndex", kRecordFields},
                                                            {"_StorageInfo", kRecordFields}});

/// Compares what the plain unpickler has read with what the fast path has. Values may form cycles.
class Comparison {
 public:
  bool are_equal(Value plain, Value fast) && {
    expect_equal(plain, fast);
    while (!waiting_.empty()) {
      const Pair next = waiting_.back();
      waiting_.pop_back();
      if (!are_alike(next.key, next.value)) return false;
    }
    return true;
  }

 private:
  void expect_equal(Value plain, Value fast) {
    if (seen_.emplace(plain.identity(), fast.identity()).second) waiting_.push_back({plain, fast});
  }

  /// Compares two nodes, and leaves their parts for later.
  bool are_alike(Value plain, Value fast) {
    using enum Value::Kind;
    if (plain.is(kObject) && fast.is(kTuple)) {
      if (plain.type_name() == "Size") return are_alike(plain.object().arguments.at(0), fast);
      return are_alike(mapped(kRecordFields, [&](auto name) { return plain.get(name); }),
                       fast.items());
    }
    if (plain.kind() != fast.kind()) return false;
    switch (plain.kind()) {
      case kNone:
      case kStorage: return true;
      case kBool: return plain.boolean() == fast.boolean();
      case kInteger: return plain.integer() == fast.integer();
      case kFloat:
        return std::bit_cast<uint64_t>(plain.real()) == std::bit_cast<uint64_t>(fast.real());
      case kBigInteger:
      case kString:
      case kBytes:
      case kByteArray: return plain.text() == fast.text();
      case kGlobal: return plain.describe() == fast.describe();
      case kDict:
      case kObject: return are_alike(parts_of(plain), parts_of(fast));
      default: return are_alike(plain.items(), fast.items());
    }
  }
  bool are_alike(std::span<const Value> plain, std::span<const Value> fast) {
    if (plain.size() != fast.size()) return false;
    for (size_t i = 0; i < plain.size(); ++i) expect_equal(plain[i], fast[i]);
    return true;
  }

  static std::vector<Value> parts_of(Value value) {
    if (value.is(Value::Kind::kObject)) {
      const Object& object = value.object();
      const auto [items, pairs] =
          object.contents != nullptr ? *object.contents : Object::Contents();
      return {object.callable, object.arguments, object.state, items, pairs};
    }
    std::vector<Value> parts;
    for (const auto& [key, item] : value.pairs()) parts.insert(parts.end(), {key, item});
    return parts;
  }

  std::set<std::pair<const void*, const void*>> seen_;
  std::vector<Pair> waiting_;
};

/// The fast path may refuse what the plain unpickler takes, but may never read it otherwise.
void compare_unpicklers(std::string_view bytes) {
  // The window holds at least one record, so it slides over a short pickle only if more follows.
  constexpr int64_t kLeastWindow = RecordReader::kLongestRecord;
  const std::string padded = std::string(bytes) + std::string(kLeastWindow, '\0');
  Arena arena;
  Value plain;
  std::string_view rest = padded;
  const bool is_pickle = is_accepted([&] { plain = unpickle(rest, arena); });
  const auto is_read_through = [&](int64_t window_bytes) {
    Value fast;
    const bool is_read = is_accepted([&] {
      fast = unpickle_records(*borrowed_source(padded), window_bytes, arena, kRecordClasses);
    });
    require(!is_read || is_pickle, "the fast path takes only sound pickles");
    require(!is_read || Comparison().are_equal(plain, fast), "the fast path reads the same values");
    return is_read;
  };
  const int64_t small_window = kLeastWindow + (std::ssize(bytes) % 8 * std::ssize(bytes) / 16);
  require(is_read_through(small_window) == is_read_through(std::ssize(padded)),
          "the size of the window changes nothing");
}

}  // namespace

void fuzz_metadata(std::string_view bytes) {
  compare_unpicklers(bytes);
  const DcpMetadata metadata = read_dcp_metadata(as_file(bytes));
  const std::vector<Location> files(metadata.files.size());
  for (const DcpMetadata::Entry& entry : metadata.entries) {
    if (!entry.dtype) continue;
    std::vector<HeldPiece> pieces;
    pieces.reserve(entry.chunks.size());
    for (size_t i = 0; i < entry.chunks.size(); ++i) {
      const auto [box, place] = entry.chunks[i];
      pieces.push_back({place.file, {box.origin, Tensor::zeros(*entry.dtype, box.shape)}});
    }
    read_start_of(join_pieces(*entry.dtype, entry.shape, std::move(pieces), files, true));
  }
}

}  // namespace reshard
