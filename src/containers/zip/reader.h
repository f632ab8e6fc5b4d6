#pragma once

#include <unordered_map>
#include <vector>

#include "core/source.h"

namespace reshard {

struct ZipRecord {
  std::string name;
  uint16_t method = 0;
  uint32_t crc = 0;
  int64_t stored_bytes = 0;
  int64_t size_bytes = 0;
  int64_t header_offset = 0;
  /// Where the record's entry in the directory starts.
  int64_t entry_offset = 0;
};

/// A zip's directory. Damage throws Malformed while it is opened, and Error later.
class ZipReader {
 public:
  explicit ZipReader(const SourcePtr& archive) : ZipReader(archive, head_of(*archive)) {}
  /// Takes the result of `head_of`, from a caller that has already read it.
  ZipReader(SourcePtr archive, std::string head);
  static std::string head_of(const Source& archive);

  const std::vector<ZipRecord>& records() const { return records_; }
  const ZipRecord* find(const std::string& name) const;

  /// Opens a record's contents. A CRC of zero means none, as torch can be told to write that.
  SourcePtr open(const ZipRecord& record) const;
  /// Reads all of a record of at most `max_bytes`, and checks its CRC.
  std::string read(const ZipRecord& record, int64_t max_bytes) const;

 private:
  struct Directory {
    int64_t count = 0;
    int64_t size_bytes = 0;
    int64_t offset = 0;
  };

  std::string fetch(int64_t offset, int64_t size) const;
  Directory find_directory();
  void read_directory(const Directory& directory);

  SourcePtr archive_;
  /// The first and last bytes of the archive. For a DCP item they hold every header.
  std::string head_;
  std::string tail_;
  std::vector<ZipRecord> records_;
  std::unordered_map<std::string_view, size_t> positions_;
};

/// The length of the local header at the front of `bytes`, with its name and extra field.
int64_t local_header_bytes(std::string_view bytes);

}  // namespace reshard
