#include "containers/zip/reader.h"

#include <algorithm>
#include <atomic>

#include "base/text.h"
#include "containers/binary.h"
#include "containers/compressed.h"
#include "containers/zip/format.h"
#include "kernels/crc.h"

namespace reshard {
namespace {

using namespace zip;

constexpr int64_t kEndsBytes = 2048;
constexpr int64_t kLongestComment = 65535;
constexpr int64_t kLargestDirectory = int64_t{512} << 20;
constexpr int64_t kUnknown = -1;

int64_t size_at(std::string_view bytes, size_t offset) {
  const auto size = field_at<int64_t>(bytes, offset);
  if (size < 0 || size > INT64_MAX / 4) throw Malformed("a zip64 field is out of range");
  return size;
}

/// The extra field has a value for just those fields that overflowed, in this order.
void apply_zip64_extra(std::string_view extras, ZipRecord& record) {
  while (extras.size() >= 4) {
    const std::string_view body = extras.substr(4, field_at<uint16_t>(extras, 2));
    if (field_at<uint16_t>(extras, 0) == kZip64ExtraId) {
      size_t at = 0;
      for (int64_t* field : {&record.size_bytes, &record.stored_bytes, &record.header_offset}) {
        if (*field == kSeeZip64) *field = size_at(body, std::exchange(at, at + sizeof(int64_t)));
      }
      return;
    }
    extras.remove_prefix(4 + body.size());
  }
}

/// Only a record's own header says where its data start, so that read waits until they are needed.
class RecordSource final : public Source {
 public:
  RecordSource(SourcePtr archive, ZipRecord record, int64_t data_offset)
      : archive_(std::move(archive)), record_(std::move(record)), data_offset_(data_offset) {}

  std::unique_ptr<Reader> open() const override {
    if (data_offset_ == kUnknown) {
      data_offset_ =
          record_.header_offset + reading(name(), [&] {
            return local_header_bytes(archive_->read(record_.header_offset, kLocalBytes));
          });
    }
    SourcePtr stored = range_of(archive_, data_offset_, record_.stored_bytes, record_.name);
    std::unique_ptr<Reader> data = record_.method == kStored
                                       ? stored->open()
                                       : Decompressor::open(Codec::kDeflate, std::move(stored));
    return make_reader([data = std::move(data)](int64_t at, Bytes into) { data->read(at, into); },
                       [crc = record_.crc] { return crc; });
  }
  std::string name() const override { return formatted("{}: {}", archive_->name(), record_.name); }
  int64_t size_bytes() const override { return record_.size_bytes; }
  FilePosition file_position() const override {
    return {archive_->file_position().file,
            archive_->file_position().offset + record_.header_offset};
  }
  bool has_crc() const override { return record_.crc != 0; }
  bool is_sequential() const override { return record_.method != kStored; }

 private:
  SourcePtr archive_;
  ZipRecord record_;
  mutable std::atomic<int64_t> data_offset_;
};

}  // namespace

int64_t local_header_bytes(std::string_view bytes) {
  if (!bytes.starts_with(kLocalMagic))
    throw Malformed("a zip record has no header where it should");
  return kLocalBytes + field_at<uint16_t>(bytes, 26) + field_at<uint16_t>(bytes, 28);
}

std::string ZipReader::head_of(const Source& archive) {
  return archive.read(0,
                      archive.size_bytes() <= 2 * kEndsBytes ? archive.size_bytes() : kEndsBytes);
}

ZipReader::ZipReader(SourcePtr archive, std::string head)
    : archive_(std::move(archive)), head_(std::move(head)) {
  const int64_t size = archive_->size_bytes();
  tail_ = fetch(size - std::min(size, kEndsBytes), std::min(size, kEndsBytes));
  read_directory(find_directory());
  for (size_t i = 0; i < records_.size(); ++i) {
    if (!positions_.emplace(records_[i].name, i).second) {
      throw Malformed("the zip has two records called {}", records_[i].name);
    }
  }
}

std::string ZipReader::fetch(int64_t offset, int64_t size) const {
  require_range(*archive_, offset, size, "a part of the zip");
  const int64_t tail_offset = archive_->size_bytes() - std::ssize(tail_);
  if (offset + size <= std::ssize(head_)) return head_.substr(offset, size);
  if (offset >= tail_offset) return tail_.substr(offset - tail_offset, size);
  return archive_->read(offset, size);
}

ZipReader::Directory ZipReader::find_directory() {
  const int64_t size = archive_->size_bytes();
  const auto find_end = [&] {
    return std::ssize(tail_) < kEndBytes ? std::string::npos
                                         : tail_.rfind(kEndMagic, tail_.size() - kEndBytes);
  };
  if (find_end() == std::string::npos) {
    const int64_t reach = std::min(size, kEndBytes + kLongestComment);
    tail_ = fetch(size - reach, reach);
  }
  if (find_end() == std::string::npos) {
    throw damaged("{}: truncated or overwritten: it does not end in a zip directory",
                  archive_->name())
        .with_cause(Cause::kInterruptedSave);
  }
  const int64_t end_offset = size - static_cast<int64_t>(tail_.size() - find_end());
  if (end_offset >= kLocatorBytes) {
    const std::string locator = fetch(end_offset - kLocatorBytes, kLocatorBytes);
    if (locator.starts_with(kLocatorMagic)) {
      const std::string end = fetch(size_at(locator, 8), kEnd64Bytes);
      if (!end.starts_with(kEnd64Magic)) throw Malformed("the zip64 end record is missing");
      return {size_at(end, 32), size_at(end, 40), size_at(end, 48)};
    }
  }
  const std::string end = fetch(end_offset, kEndBytes);
  return {field_at<uint16_t>(end, 10), field_at<uint32_t>(end, 12), field_at<uint32_t>(end, 16)};
}

void ZipReader::read_directory(const Directory& directory) {
  if (directory.size_bytes > kLargestDirectory) {
    throw Malformed("the zip directory claims {}", human_bytes(directory.size_bytes));
  }
  const std::string bytes = fetch(directory.offset, directory.size_bytes);
  std::string_view rest = bytes;
  while (std::ssize(records_) < directory.count) {
    if (!rest.starts_with(kEntryMagic)) throw Malformed("the zip directory is corrupt");
    const size_t name_bytes = field_at<uint16_t>(rest, 28);
    const size_t extra_bytes = field_at<uint16_t>(rest, 30);
    const size_t entry_bytes =
        kEntryBytes + name_bytes + extra_bytes + field_at<uint16_t>(rest, 32);
    if (entry_bytes > rest.size()) throw Malformed("the zip directory is cut short");
    ZipRecord record{.name = std::string(rest.substr(kEntryBytes, name_bytes)),
                     .method = field_at<uint16_t>(rest, 10),
                     .crc = field_at<uint32_t>(rest, kEntryCrcAt),
                     .stored_bytes = field_at<uint32_t>(rest, 20),
                     .size_bytes = field_at<uint32_t>(rest, 24),
                     .header_offset = field_at<uint32_t>(rest, 42),
                     .entry_offset = directory.offset + (rest.data() - bytes.data())};
    apply_zip64_extra(rest.substr(kEntryBytes + name_bytes, extra_bytes), record);
    if ((field_at<uint16_t>(rest, 8) & 1) != 0) throw Malformed("{} is encrypted", record.name);
    records_.push_back(std::move(record));
    rest.remove_prefix(entry_bytes);
  }
}

const ZipRecord* ZipReader::find(const std::string& name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? nullptr : &records_[found->second];
}

SourcePtr ZipReader::open(const ZipRecord& record) const {
  if (record.method != kStored && record.method != kDeflated) {
    throw unsupported("{}: {} is compressed by zip method {}, and only deflate is read",
                      archive_->name(), record.name, record.method)
        .with_cause(Cause::kUnknownCompression);
  }
  if (record.method == kStored && record.stored_bytes != record.size_bytes) {
    throw Malformed("the zip gives two sizes for {}", record.name);
  }
  require_range(*archive_, record.header_offset, kLocalBytes + record.stored_bytes, record.name);
  int64_t data_offset = kUnknown;
  if (record.header_offset + kLocalBytes <= std::ssize(head_)) {
    data_offset =
        record.header_offset + local_header_bytes(fetch(record.header_offset, kLocalBytes));
  }
  return std::make_shared<RecordSource>(archive_, record, data_offset);
}

std::string ZipReader::read(const ZipRecord& record, int64_t max_bytes) const {
  if (record.size_bytes > max_bytes) {
    throw Malformed("{} has {}, and the limit is {}", record.name, human_bytes(record.size_bytes),
                    human_bytes(max_bytes));
  }
  std::string bytes;
  if (record.method == kStored) {
    const int64_t header_bytes = local_header_bytes(fetch(record.header_offset, kLocalBytes));
    bytes = fetch(record.header_offset + header_bytes, record.size_bytes);
  } else {
    require_range(*archive_, record.header_offset, record.stored_bytes, record.name);
    if (record.size_bytes > most_expanded_bytes(record.stored_bytes)) {
      throw Malformed("{} expands from {} to {}, which is beyond the limit", record.name,
                      human_bytes(record.stored_bytes), human_bytes(record.size_bytes));
    }
    bytes = open(record)->read(0, record.size_bytes);
  }
  if (record.crc != 0 && crc_of(bytes) != record.crc) {
    throw Malformed(Cause::kChecksum, "CRC mismatch in " + record.name);
  }
  return bytes;
}

}  // namespace reshard
