#include "engine/strided_copy.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "engine/elementwise.h"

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

/// The kernels want packed elements, so strided ends of the chain go through a buffer.
int64_t convert_batch(const Run& run, const char* from, char* to, const Run::Axis& batch) {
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
  int64_t overflows = 0;
  for (const Step& step : run.steps) {
    overflows +=
        apply(step, from, is_packed && &step == &run.steps.back() ? to : spare, batch.count);
    from = spare;
    std::swap(spare, other);
  }
  if (!is_packed) copy_row(from, to, {batch.count, width, batch.target_stride}, width);
  return overflows;
}

int64_t convert_row(const Run& run, const char* from, char* to, const Run::Axis& row) {
  int64_t overflows = 0;
  for (int64_t done = 0; done < row.count; done += kElementwiseBatch) {
    Run::Axis batch = row;
    batch.count = std::min(kElementwiseBatch, row.count - done);
    overflows += convert_batch(run, from + (done * row.source_stride),
                               to + (done * row.target_stride), batch);
  }
  return overflows;
}

int64_t copy_block(const Run& run, size_t first_axis, const char* from, char* to) {
  const Run::Axis& axis = run.axes[first_axis];
  if (first_axis + 1 == run.axes.size()) {
    if (!run.steps.empty()) return convert_row(run, from, to, axis);
    copy_row(from, to, axis, run.source_width());
    return 0;
  }
  int64_t overflows = 0;
  for (int64_t i = 0; i < axis.count; ++i) {
    overflows += copy_block(run, first_axis + 1, from + (i * axis.source_stride),
                            to + (i * axis.target_stride));
  }
  return overflows;
}

}  // namespace

int64_t copy_strided(Run run, const char* from, char* to) {
  run.simplify(&Run::Axis::target_stride);
  return copy_block(run, 0, from + run.source_offset, to + run.target_offset);
}

}  // namespace reshard
