// Where a matrix is cut by its columns into several files, making each file in turn would read all
// of it for each. A scatter reads a block of rows once, and gives every file its share.
#pragma once

#include <deque>

#include "engine/write/output_file.h"

namespace reshard {

class ColumnScatter {
 public:
  /// Finds the entries that gain from a scatter, among those that `is_free` accepts. It marks them
  /// as tiled, so that windows skip them.
  static std::vector<ColumnScatter> claim(
      std::deque<OutputFile>& files, int64_t buffer_bytes,
      const std::function<bool(size_t file, size_t entry)>& is_free);

  int64_t steps() const { return divide_up(whole_.shape()[0], rows_at_once_); }
  /// The memory for a block of rows, and for packing one file's share of it.
  int64_t buffer_bytes() const;
  /// Writes block number `step` to all files, and returns the number of bytes written.
  int64_t write(int64_t step, Worker& worker) const;

 private:
  struct Share {
    OutputFile* file;
    size_t entry;
    Box box;
  };

  explicit ColumnScatter(Tensor whole) : whole_(std::move(whole)) {}
  void choose_blocks(int64_t buffer_bytes);
  int64_t row_bytes() const { return whole_.size_bytes() / whole_.shape()[0]; }

  Tensor whole_;
  std::vector<Share> shares_;
  int64_t rows_at_once_ = 1;
  /// For direct writes, each share of a block is moved on to the next page of its file. That takes
  /// this many rows of the next block. It is zero otherwise.
  int64_t further_rows_ = 0;
};

}  // namespace reshard
