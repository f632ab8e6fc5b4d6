#pragma once

#include "core/plan.h"

namespace reshard {

/// Appends a zip to a layout. Records are stored and aligned to 64 bytes, so that they can be
/// mapped, and have their sizes up front, so that all offsets are known before any data.
class ZipWriter {
 public:
  explicit ZipWriter(Layout& layout) : layout_(layout), start_(layout.size_bytes()) {}

  void add(std::string name, std::string_view bytes);
  /// Adds a record for a tensor, which `label` names in messages.
  void add(std::string name, const Tensor& tensor, std::string label);
  void finish();

 private:
  struct Record {
    std::string name;
    int64_t size_bytes = 0;
    int64_t header_offset = 0;
    uint32_t crc = 0;
    /// The layout's entry, if the executor is to supply the CRC.
    std::optional<size_t> entry;
  };

  int64_t position() const { return layout_.size_bytes() - start_ + std::ssize(pending_); }
  void add_header(const Record& record);
  void add_common_fields(const Record& record, size_t extra_bytes);
  void add_directory_entry(const Record& record);
  void add_end(int64_t directory_offset);

  Layout& layout_;
  int64_t start_;
  /// The bytes since the last tensor, which will become one entry of the layout.
  std::string pending_;
  std::vector<Record> records_;
};

}  // namespace reshard
