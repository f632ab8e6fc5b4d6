#include "engine/write/column_scatter.h"

#include <algorithm>

#include "kernels/strided_copy.h"

namespace reshard {
namespace {

/// With its further rows, a block of this size still takes only one direct read.
constexpr int64_t kDirectBlockBytes = kHugePageBytes - (kHugePageBytes / 16);

/// The matrix of which `tensor` is some columns, or null.
const Tensor* whole_of(const Tensor& tensor) {
  if (tensor.recipe().slice_origin() == nullptr || tensor.rank() != 2 || tensor.numel() == 0)
    return nullptr;
  const Tensor& whole = tensor.recipe().inputs()[0];
  return whole.shape()[0] == tensor.shape()[0] ? &whole : nullptr;
}

/// Whether reading this tensor alone would skip bytes between its rows.
bool has_gaps(const Tensor& tensor) {
  bool found = false;
  tensor.visit_all([&](Run run) {
    run.simplify(&Run::Axis::source_stride);
    found =
        found || run.axes[0].count * run.axes[0].source_stride > run.numel() * run.source_width();
  });
  return found;
}

}  // namespace

std::vector<ColumnScatter> ColumnScatter::claim(
    std::deque<OutputFile>& files, int64_t buffer_bytes,
    const std::function<bool(size_t, size_t)>& is_free) {
  std::vector<ColumnScatter> scatters;
  std::unordered_map<const void*, size_t> positions;
  for (size_t file = 0; file < files.size(); ++file) {
    for (size_t entry = 0; entry < files[file].entries().size(); ++entry) {
      const Tensor& tensor = files[file].entries()[entry].tensor;
      const Tensor* whole = whole_of(tensor);
      if (whole == nullptr || !is_free(file, entry) || !has_gaps(tensor)) continue;
      const auto [position, is_new] = positions.emplace(whole->identity(), scatters.size());
      if (is_new) scatters.push_back(ColumnScatter(*whole));
      scatters[position->second].shares_.push_back(
          {&files[file], entry, {*tensor.recipe().slice_origin(), tensor.shape()}});
    }
  }
  // A block takes half of the buffer at most, since a share of it is packed beside it.
  std::erase_if(scatters, [&](const ColumnScatter& scatter) {
    return scatter.shares_.size() < 2 || scatter.row_bytes() > buffer_bytes / 2;
  });
  for (ColumnScatter& scatter : scatters) scatter.choose_blocks(buffer_bytes);
  return scatters;
}

void ColumnScatter::choose_blocks(int64_t buffer_bytes) {
  const bool is_direct = std::ranges::all_of(shares_, &OutputFile::is_direct, &Share::file);
  const int64_t ideal_bytes =
      std::max(kWindowBytes * std::ssize(shares_), is_direct ? kDirectBlockBytes : 0);
  const int64_t block_bytes = std::min(ideal_bytes, buffer_bytes / 2);
  rows_at_once_ = std::max<int64_t>(1, block_bytes / row_bytes());
  int64_t rows_per_page = 0;
  for (const Share& share : shares_)
    rows_per_page = std::max(
        rows_per_page, divide_up(page_bytes(), share.box.shape[1] * width_of(whole_.dtype())));
  constexpr int64_t kLeastPagesPerShare = 8;
  if (rows_at_once_ >= kLeastPagesPerShare * rows_per_page && is_direct)
    further_rows_ = rows_per_page;
  for (const Share& share : shares_)
    further_rows_ > 0 ? share.file->set_pages_taken(share.entry)
                      : share.file->set_tiled(share.entry);
}

int64_t ColumnScatter::buffer_bytes() const {
  int64_t widest = 0;
  for (const Share& share : shares_) widest = std::max(widest, share.box.shape[1]);
  const int64_t bytes_per_row = row_bytes() + (widest * width_of(whole_.dtype()));
  return ((rows_at_once_ + further_rows_) * bytes_per_row) + (2 * page_bytes());
}

int64_t ColumnScatter::write(int64_t step, Worker& worker) const {
  const int64_t columns = whole_.shape()[1];
  const int64_t width = width_of(whole_.dtype());
  const int64_t first_row = step * rows_at_once_;
  const int64_t rows = std::min(rows_at_once_ + further_rows_, whole_.shape()[0] - first_row);
  const int64_t block_bytes = rows * columns * width;
  const Bytes buffer = worker.buffer(buffer_bytes());
  worker.gatherer().gather_range(whole_, first_row * columns, (first_row + rows) * columns,
                                 buffer.data());
  char* const to_write = &buffer[round_up(block_bytes, page_bytes()) + page_bytes()];

  int64_t written = 0;
  for (const auto& [file, entry, box] : shares_) {
    const int64_t share_bytes = box.shape[1] * width;
    const int64_t entry_offset = file->entries()[entry].offset;
    const int64_t start = entry_offset + (first_row * share_bytes);
    const int64_t unit = further_rows_ > 0 ? page_bytes() : 1;
    const int64_t begin = round_up(start, unit);
    const int64_t end = std::min(round_up(start + (rows_at_once_ * share_bytes), unit),
                                 file->skipped_in(entry).second);
    if (begin >= end) continue;
    copy_strided({.stored_dtype = DType::kUInt8,
                  .source_offset = box.origin[1] * width,
                  .axes = {{rows, columns * width, share_bytes}, {share_bytes, 1, 1}}},
                 buffer.data(), to_write - (begin - start));
    file->write_part(entry, begin - entry_offset, {to_write, static_cast<size_t>(end - begin)},
                     worker);
    written += end - begin;
  }
  return written;
}

}  // namespace reshard
