// Where a matrix is cut by its columns into several files, making each file in turn would read all
// of it for each. A scatter reads a block of rows once, and gives every file its share.
#pragma once

#include <deque>

#include "engine/write/output_file.h"

namespace reshard {

class ColumnScatter {
 public:
  /// Takes over those entries of `files` that `is_free` accepts and that gain from it.
  static std::vector<ColumnScatter> claim(
      std::deque<OutputFile>& files, int64_t buffer_bytes,
      const std::function<bool(size_t file, size_t entry)>& is_free);

  int64_t steps() const { return divide_up(whole_.shape()[0], rows_at_once_); }
  /// A block of rows, and room to pack a share of it.
  int64_t buffer_bytes() const {
    return 2 * rows_at_once_ * (whole_.size_bytes() / whole_.shape()[0]);
  }
  /// Returns the bytes written.
  int64_t write(int64_t step, Worker& worker) const;

 private:
  struct Share {
    OutputFile* file;
    size_t entry;
    Box box;
  };

  explicit ColumnScatter(Tensor whole) : whole_(std::move(whole)) {}

  Tensor whole_;
  std::vector<Share> shares_;
  int64_t rows_at_once_ = 1;
};

}  // namespace reshard
