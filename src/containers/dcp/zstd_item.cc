// Reads DCP items inside a zstd frame. A zip's directory is at the far end of the stream, and
// torch's local headers have no sizes. So the records are walked from the front: a pickle ends at
// its STOP, small records end at their descriptors, and the pickle says how long the storage is.
#include "base/text.h"
#include "containers/binary.h"
#include "containers/compressed.h"
#include "containers/dcp/items.h"
#include "containers/pickle/pickle.h"
#include "containers/torch/load.h"
#include "containers/zip/format.h"
#include "containers/zip/reader.h"
#include "kernels/crc.h"

namespace reshard {
namespace {

/// How much is decompressed to find a tensor's data. The records before them take far less.
constexpr size_t kHeadBytes = size_t{64} << 10;
constexpr int64_t kLargestValue = int64_t{256} << 20;
constexpr size_t kDescriptorBytes = 16;

/// A storage within the stream. Its CRC is in the descriptor that follows it.
class StreamedRecord final : public Source {
 public:
  StreamedRecord(SourcePtr frame, int64_t offset, int64_t size_bytes, bool has_crc)
      : frame_(std::move(frame)), offset_(offset), size_bytes_(size_bytes), has_crc_(has_crc) {}

  std::unique_ptr<Reader> open() const override {
    const std::shared_ptr<Reader> stream = Decompressor::open(Codec::kZstd, frame_);
    const auto read_crc = [this, stream] {
      std::string descriptor(kDescriptorBytes, '\0');
      stream->read(offset_ + size_bytes_, descriptor);
      return field_at<uint32_t>(descriptor, zip::kDescriptorMagic.size());
    };
    return make_reader([this, stream](int64_t at, Bytes into) { stream->read(offset_ + at, into); },
                       read_crc);
  }
  std::string name() const override { return frame_->name(); }
  int64_t size_bytes() const override { return size_bytes_; }
  FilePosition file_position() const override { return frame_->file_position(); }
  bool has_crc() const override { return has_crc_; }
  bool is_sequential() const override { return true; }

 private:
  SourcePtr frame_;
  int64_t offset_;
  int64_t size_bytes_;
  bool has_crc_;
};

std::string_view take(std::string_view& bytes, size_t size) {
  if (size > bytes.size()) throw Malformed("the item's headers are cut short");
  const std::string_view front = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return front;
}

/// Steps over a local header, and gives the record's name.
std::string_view take_header(std::string_view& bytes) {
  const std::string_view header = take(bytes, local_header_bytes(bytes));
  return header.substr(zip::kLocalBytes, field_at<uint16_t>(header, 26));
}

/// Steps over the descriptor of `contents`, and says whether it has a CRC.
bool take_descriptor(std::string_view& bytes, std::string_view contents) {
  const std::string_view descriptor = take(bytes, kDescriptorBytes);
  const auto crc = field_at<uint32_t>(descriptor, zip::kDescriptorMagic.size());
  if (!descriptor.starts_with(zip::kDescriptorMagic) || (crc != 0 && crc != crc_of(contents))) {
    throw Malformed(Cause::kChecksum, "CRC mismatch in the item's headers");
  }
  return crc != 0;
}

}  // namespace

Document load_zstd_value(const SourcePtr& frame) {
  const std::unique_ptr<Decompressor> stream = Decompressor::open(Codec::kZstd, frame);
  std::string bytes;
  const int64_t most = std::min(kLargestValue, most_expanded_bytes(frame->size_bytes()));
  std::string block(kHeadBytes, '\0');
  while (const size_t filled = stream->read_more(block)) {
    if (std::ssize(bytes) >= most) {
      throw unsupported("{}: it expands to more than {}, the limit for a value that is no tensor",
                        frame->name(), human_bytes(most));
    }
    bytes.append(block, 0, filled);
  }
  return load_torch(memory_source(std::move(bytes), frame->name()));
}

Document load_zstd_tensor(const SourcePtr& frame) {
  std::string head(kHeadBytes, '\0');
  head.resize(Decompressor::open(Codec::kZstd, frame)->read_more(head));
  std::string_view rest = head;
  if (!take_header(rest).ends_with("/data.pkl")) throw Malformed("the item starts with no pickle");

  auto arena = std::make_shared<Arena>();
  StorageTable storages(*arena);
  const std::string_view from_pickle = rest;
  const Value root = unpickle(rest, *arena, std::ref(storages));
  const bool has_crc =
      take_descriptor(rest, from_pickle.substr(0, from_pickle.size() - rest.size()));
  if (storages.by_key().size() != 1) throw Malformed("the item does not have exactly one storage");
  const auto& [key, entry] = *storages.by_key().begin();

  for (auto name = take_header(rest); !name.ends_with("/data/" + key); name = take_header(rest)) {
    const std::string_view contents = take(rest, rest.find(zip::kDescriptorMagic));
    take_descriptor(rest, contents);
    if (name.ends_with("/byteorder") && contents != "little") throw Malformed("it is big-endian");
  }
  StorageTable::attach(entry, std::make_shared<StreamedRecord>(frame, head.size() - rest.size(),
                                                               entry.size_bytes, has_crc));
  return {std::move(arena), root};
}

}  // namespace reshard
