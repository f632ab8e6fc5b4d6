#include "containers/safetensors.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "containers/binary.h"
#include "containers/json.h"

namespace reshard {
namespace {

constexpr int64_t kLengthBytes = 8;
/// The limit of the reference implementation.
constexpr int64_t kLargestHeader = 100'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";

/// A tensor, and the range of its bytes after the header.
struct Stored {
  int64_t begin = 0;
  int64_t end = 0;
  NamedTensor named;
};

/// safetensors counts 4-bit values, where PyTorch counts their pairs.
bool counts_halves(DType dtype, const Dims& shape) {
  return dtype == DType::kFloat4E2M1x2 && !shape.empty();
}

Stored parse_entry(const SourcePtr& source, int64_t data_offset, std::string name, Value entry) {
  const Value offsets = entry.at("data_offsets");
  const int64_t begin = offsets.at(0).integer();
  const int64_t end = offsets.at(1).integer();
  if (begin < 0 || end < begin) throw Malformed("'{}' has impossible offsets", name);
  require_range(*source, checked_add(data_offset, begin), end - begin, "'" + name + "'");

  Dims shape = entry.at("shape").dims();
  const std::string_view dtype_name = entry.at("dtype").text();
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::safetensors_name, dtype_name);
  if (!dtype) {
    Error problem = unsupported("{}: '{}' has the dtype {}, which PyTorch does not have",
                                source->name(), name, dtype_name);
    return {
        begin,
        end,
        {std::move(name), Tensor::unreadable(DType::kBits8, {end - begin}, std::move(problem))}};
  }
  if (counts_halves(*dtype, shape)) shape.back() /= 2;
  if (checked_numel(shape) * width_of(*dtype) != end - begin) {
    throw Malformed("'{}' is {}{}, but has {} bytes", name, dtype_name, to_string(shape),
                    end - begin);
  }
  return {begin,
          end,
          {std::move(name), Tensor::dense(source, *dtype, std::move(shape), data_offset + begin)}};
}

SafetensorsFile parse(const SourcePtr& source) {
  const auto header_bytes = field_at<int64_t>(source->read(0, kLengthBytes), 0);
  if (header_bytes > kLargestHeader) {
    throw Malformed("the safetensors header claims {}", human_bytes(header_bytes));
  }
  const Document header = parse_json(source->read(kLengthBytes, header_bytes));
  const int64_t data_offset = kLengthBytes + header_bytes;

  SafetensorsFile file;
  std::vector<Stored> entries;
  std::unordered_set<std::string_view> names;
  for (const auto& [key, value] : header.root.pairs()) {
    if (!names.insert(key.text()).second) throw Malformed("'{}' is listed twice", key.text());
    if (key.text() != kMetadataKey) {
      entries.push_back(parse_entry(source, data_offset, std::string(key.text()), value));
      continue;
    }
    for (const Pair& pair : value.fields()) {
      if (pair.value.is(Value::Kind::kString))
        file.metadata.emplace(pair.key.text(), pair.value.text());
    }
  }

  std::ranges::stable_sort(entries, {}, [](const Stored& s) { return std::pair(s.begin, s.end); });
  int64_t covered = 0;
  for (Stored& entry : entries) {
    if (entry.begin != covered) {
      throw Malformed("there is {} before '{}'", entry.begin < covered ? "an overlap" : "a gap",
                      entry.named.name);
    }
    covered = entry.end;
    file.tensors.push_back(std::move(entry.named));
  }
  if (const int64_t surplus = source->size_bytes() - data_offset - covered; surplus != 0) {
    throw Malformed("its last {} belong to no tensor", counted(surplus, "byte"));
  }
  return file;
}

Value header_entry(Arena& arena, const NamedTensor& named, int64_t offset) {
  const Tensor& tensor = named.tensor;
  if (const Error* problem = tensor.problem()) throw Error(*problem);
  const std::string_view dtype_name = info_of(tensor.dtype()).safetensors_name;
  if (dtype_name.empty() || (tensor.dtype() == DType::kFloat4E2M1x2 && tensor.rank() == 0)) {
    throw unsupported("'{}' is {}, which safetensors cannot hold", named.name, tensor.describe())
        .with_hint(message("leave it out with {}, or use `merge` with {}", option::kExclude,
                           option::kFormat("torch")));
  }
  if (named.name == kMetadataKey || !is_utf8(named.name)) {
    throw unsupported("'{}' cannot be a name in safetensors", named.name)
        .with_cause(Cause::kUnreadableTensor);
  }
  Dims shape = tensor.shape();
  if (counts_halves(tensor.dtype(), shape)) shape.back() *= 2;
  return arena.dict(
      {{"dtype", arena.string(dtype_name)},
       {"shape", arena.integers(shape)},
       {"data_offsets", arena.integers({offset, checked_add(offset, tensor.size_bytes())})}});
}

}  // namespace

bool starts_like_safetensors(std::string_view head) {
  return std::ssize(head) > kLengthBytes && field_at<uint32_t>(head, 4) == 0 &&
         head[kLengthBytes] == '{';
}

SafetensorsFile read_safetensors(const SourcePtr& source) {
  return reading(source->name(), [&] { return parse(source); });
}

Layout lay_out_safetensors(std::vector<NamedTensor> tensors, SafetensorsMetadata metadata) {
  // The widest types go first, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const NamedTensor& named) { return width_of(named.tensor.dtype()); });
  Arena arena;
  // transformers 4 fails on a file without this entry.
  metadata.try_emplace("format", "pt");
  const Value texts = arena.dict();
  for (const auto& [key, text] : metadata) arena.insert(texts, key, arena.string(text));
  const Value header = arena.dict({{kMetadataKey, texts}});
  int64_t offset = 0;
  for (const NamedTensor& named : tensors) {
    arena.insert(header, named.name, header_entry(arena, named, offset));
    offset += named.tensor.size_bytes();
  }
  std::string text = to_json(header, JsonStyle::kCompact);
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  if (std::ssize(text) > kLargestHeader) {
    throw unsupported("{} tensors are too many for one safetensors header", tensors.size())
        .with_hint(message("pass a smaller {}", option::kMaxShardSize));
  }

  std::string length;
  append_field<int64_t>(length, text.size());
  Layout layout;
  layout.append(length + text);
  for (NamedTensor& named : tensors) layout.append(std::move(named.tensor), std::move(named.name));
  return layout;
}

}  // namespace reshard
