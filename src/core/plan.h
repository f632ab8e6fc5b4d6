// What a job will write, down to the byte, before any byte moves.
#pragma once

#include "base/location.h"
#include "core/tensor.h"

namespace reshard {

/// A tensor's elements, in row-major order, at a place in a file. Headers are tensors of bytes.
struct Entry {
  int64_t offset = 0;
  Tensor tensor;
  std::string name;  ///< For messages; empty for headers.
  /// Places later in the file that receive the CRC-32 of these bytes.
  std::vector<int64_t> crc_fields;

  int64_t end() const { return offset + tensor.size_bytes(); }
};

/// The contents of one file. It only grows at its end, so every byte has exactly one source.
class Layout {
 public:
  void append(std::string bytes);
  /// Appends a tensor's elements, and returns the index of the entry for `add_crc_field`.
  size_t append(Tensor tensor, std::string name);
  void add_crc_field(size_t entry, int64_t field_offset) {
    entries_[entry].crc_fields.push_back(field_offset);
  }

  int64_t size_bytes() const { return size_bytes_; }
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
  int64_t size_bytes_ = 0;
};

/// One file of a plan.
struct Output {
  std::string name;  ///< Relative to the output folder.
  int64_t size_bytes = 0;
  /// Makes the layout when the file's turn comes, since a million headers would not fit in memory.
  std::function<Layout()> lay_out;
  /// Set for a file of whole tensors, as opposed to the index and the side files beside it.
  bool holds_weights = false;
  /// The side file that this output copies or edits, if any. It limits the output's permissions.
  Location original;

  static Output of(std::string name, Layout layout);
  static Output of_text(std::string name, std::string text);
};

struct Plan {
  /// The files in the order in which they appear. One that makes the rest look whole comes last.
  std::vector<Output> outputs;

  int64_t size_bytes() const;
};

}  // namespace reshard
