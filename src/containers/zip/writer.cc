#include "containers/zip/writer.h"

#include <algorithm>

#include "containers/binary.h"
#include "containers/zip/format.h"
#include "kernels/crc.h"

namespace reshard {
namespace {

using namespace zip;

constexpr int64_t kAlignment = 64;
constexpr uint16_t kVersion = 45;  // The first with zip64.
constexpr uint16_t kHasDescriptor = 0x8;
constexpr uint16_t kUtf8Names = 0x800;
constexpr uint16_t kFirstDate = 0x21;  // 1 January 1980: the same input gives the same file.
constexpr size_t kExtraHeaderBytes = 4;

int64_t clamped(int64_t value) { return std::min<int64_t>(value, kSeeZip64); }

/// The zip64 extra field for those of `values` that need it.
std::string zip64_extra(std::initializer_list<int64_t> values) {
  std::string body;
  for (const int64_t value : values) {
    if (value >= kSeeZip64) append_field<int64_t>(body, value);
  }
  if (body.empty()) return body;
  std::string extra;
  append_field<uint16_t>(extra, kZip64ExtraId);
  append_field<uint16_t>(extra, body.size());
  return extra + body;
}

}  // namespace

void ZipWriter::add(std::string name, std::string_view bytes) {
  records_.push_back({std::move(name), std::ssize(bytes), position(), crc_of(bytes)});
  add_header(records_.back());
  pending_ += bytes;
}

/// The CRC goes into a descriptor behind the data, so that the file can be written in one pass.
void ZipWriter::add(std::string name, const Tensor& tensor, std::string label) {
  const int64_t size_bytes = tensor.size_bytes();
  Record& record =
      records_.emplace_back(Record{std::move(name), size_bytes, position(), 0, /*entry=*/0});
  add_header(record);
  layout_.append(std::exchange(pending_, {}));
  record.entry = layout_.append(tensor, std::move(label));
  pending_ += kDescriptorMagic;
  layout_.add_crc_field(*record.entry, start_ + position());
  append_field<uint32_t>(pending_, 0);
  for (int i = 0; i < 2; ++i) {
    size_bytes >= kSeeZip64 ? append_field<int64_t>(pending_, size_bytes)
                            : append_field<uint32_t>(pending_, size_bytes);
  }
}

void ZipWriter::add_header(const Record& record) {
  std::string extra = zip64_extra({record.size_bytes, record.size_bytes});
  const int64_t unpadded =
      position() + kLocalBytes +
      static_cast<int64_t>(record.name.size() + extra.size() + kExtraHeaderBytes);
  const int64_t padding = round_up(unpadded, kAlignment) - unpadded;
  extra += "FB";
  append_field<uint16_t>(extra, padding);
  extra.append(padding, 'Z');

  pending_ += kLocalMagic;
  add_common_fields(record, extra.size());
  pending_ += record.name + extra;
}

void ZipWriter::add_common_fields(const Record& record, size_t extra_bytes) {
  const uint16_t flags = record.entry ? kUtf8Names | kHasDescriptor : kUtf8Names;
  for (const uint16_t field : {kVersion, flags, kStored, uint16_t{0}, kFirstDate}) {
    append_field<uint16_t>(pending_, field);
  }
  append_field<uint32_t>(pending_, record.crc);
  append_field<uint32_t>(pending_, clamped(record.size_bytes));
  append_field<uint32_t>(pending_, clamped(record.size_bytes));
  append_field<uint16_t>(pending_, record.name.size());
  append_field<uint16_t>(pending_, extra_bytes);
}

void ZipWriter::add_directory_entry(const Record& record) {
  constexpr size_t kCommentDiskAndAttributeBytes = 10;
  if (record.entry) layout_.add_crc_field(*record.entry, start_ + position() + kEntryCrcAt);
  const std::string extra =
      zip64_extra({record.size_bytes, record.size_bytes, record.header_offset});
  pending_ += kEntryMagic;
  append_field<uint16_t>(pending_, kVersion);
  add_common_fields(record, extra.size());
  pending_.append(kCommentDiskAndAttributeBytes, '\0');
  append_field<uint32_t>(pending_, clamped(record.header_offset));
  pending_ += record.name + extra;
}

void ZipWriter::add_end(int64_t directory_offset) {
  const int64_t end_offset = position();
  const int64_t directory_bytes = end_offset - directory_offset;
  const int64_t count = std::ssize(records_);
  if (end_offset >= kSeeZip64 || count >= UINT16_MAX) {
    pending_ += kEnd64Magic;
    append_field<int64_t>(pending_, kEnd64Bytes - 12);  // What follows this field.
    append_field<uint16_t>(pending_, kVersion);
    append_field<uint16_t>(pending_, kVersion);
    for (const int64_t field : {int64_t{0}, count, count, directory_bytes, directory_offset}) {
      append_field<int64_t>(pending_, field);
    }
    pending_ += kLocatorMagic;
    append_field<uint32_t>(pending_, 0);
    append_field<int64_t>(pending_, end_offset);
    append_field<uint32_t>(pending_, 1);  // The number of disks.
  }
  pending_ += kEndMagic;
  append_field<uint32_t>(pending_, 0);
  append_field<uint16_t>(pending_, std::min<int64_t>(count, UINT16_MAX));
  append_field<uint16_t>(pending_, std::min<int64_t>(count, UINT16_MAX));
  append_field<uint32_t>(pending_, clamped(directory_bytes));
  append_field<uint32_t>(pending_, clamped(directory_offset));
  append_field<uint16_t>(pending_, 0);
}

void ZipWriter::finish() {
  const int64_t directory_offset = position();
  for (const Record& record : records_) add_directory_entry(record);
  add_end(directory_offset);
  layout_.append(std::exchange(pending_, {}));
}

}  // namespace reshard
