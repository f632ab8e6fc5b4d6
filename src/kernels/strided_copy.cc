#include "kernels/strided_copy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/partition.h"
#include "kernels/elementwise.h"

namespace reshard {
namespace {

template <int64_t kWidth>
void copy_elements(const char* from, char* to, Run::Axis row) {
  for (int64_t i = 0; i < row.count; ++i) {
    std::memcpy(to + (i * row.target_stride), from + (i * row.source_stride), kWidth);
  }
}

void copy_row(const char* from, char* to, const Run::Axis& row, int64_t width) {
  if (row.source_stride == width && row.target_stride == width) {
    std::memcpy(to, from, row.count * width);
    return;
  }
  switch (width) {
    case 1: copy_elements<1>(from, to, row); break;
    case 2: copy_elements<2>(from, to, row); break;
    case 4: copy_elements<4>(from, to, row); break;
    case 8: copy_elements<8>(from, to, row); break;
    default: copy_elements<16>(from, to, row); break;
  }
}

[[noreturn]] void refuse_overflow(const Step& cast) {
  throw unsupported("'{}' has values that are too large for {}, so the cast would overflow",
                    *cast.checked_name, name_of(cast.to))
      .with_hint(message("cast to a wider type, or keep this tensor as it is with {}",
                         option::kDtypeOf(std::pair(as_glob(*cast.checked_name),
                                                    std::string(name_of(cast.from))))))
      .with_tensor(*cast.checked_name);
}

/// The kernels want packed elements, so strided ends of the chain go through a buffer.
void convert_batch(const Run& run, const char* from, char* to, const Run::Axis& batch) {
  constexpr int64_t kWidestElement = 16;
  alignas(64) std::array<std::array<char, kElementwiseBatch * kWidestElement>, 2> buffers;
  char* spare = buffers[0].data();
  char* other = buffers[1].data();
  if (const int64_t width = run.source_width(); batch.source_stride != width) {
    copy_row(from, other, {batch.count, batch.source_stride, width}, width);
    from = other;
  }
  const int64_t width = run.target_width();
  const bool is_packed = batch.target_stride == width;
  for (const Step& step : run.steps) {
    const int64_t overflows =
        apply(step, from, is_packed && &step == &run.steps.back() ? to : spare, batch.count);
    if (overflows > 0 && step.checked_name != nullptr) refuse_overflow(step);
    from = spare;
    std::swap(spare, other);
  }
  if (!is_packed) copy_row(from, to, {batch.count, width, batch.target_stride}, width);
}

void convert_row(const Run& run, const char* from, char* to, const Run::Axis& row) {
  for (int64_t done = 0; done < row.count; done += kElementwiseBatch) {
    Run::Axis batch = row;
    batch.count = std::min(kElementwiseBatch, row.count - done);
    convert_batch(run, from + (done * row.source_stride), to + (done * row.target_stride), batch);
  }
}

/// The size of the run's innermost rows, if each can be moved like one element. Otherwise zero.
int64_t short_row_bytes(const Run& run) {
  const Run::Axis& row = run.axes.back();
  const int64_t width = run.source_width();
  const int64_t size_bytes = row.count * width;
  const bool is_plain =
      run.steps.empty() && row.source_stride == width && row.target_stride == width;
  return is_plain && size_bytes <= 16 && std::has_single_bit<uint64_t>(size_bytes) ? size_bytes : 0;
}

void copy_block(const Run& run, size_t first_axis, const char* from, char* to) {
  const Run::Axis& axis = run.axes[first_axis];
  if (const int64_t width = first_axis + 2 == run.axes.size() ? short_row_bytes(run) : 0) {
    copy_row(from, to, axis, width);
  } else if (first_axis + 1 < run.axes.size()) {
    for (int64_t i = 0; i < axis.count; ++i)
      copy_block(run, first_axis + 1, from + (i * axis.source_stride),
                 to + (i * axis.target_stride));
  } else if (run.steps.empty()) {
    copy_row(from, to, axis, run.source_width());
  } else {
    convert_row(run, from, to, axis);
  }
}

}  // namespace

void copy_strided(Run run, const char* from, char* to) {
  run.simplify(&Run::Axis::target_stride);
  copy_block(run, 0, from + run.source_offset, to + run.target_offset);
}

}  // namespace reshard
