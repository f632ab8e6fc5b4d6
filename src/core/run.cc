#include "core/run.h"

#include <algorithm>

namespace reshard {

int64_t Run::numel() const {
  int64_t numel = 1;
  for (const Axis& axis : axes) numel *= axis.count;
  return numel;
}

int64_t Run::source_end() const {
  int64_t end = source_offset + source_width();
  for (const Axis& axis : axes) end += (axis.count - 1) * axis.source_stride;
  return end;
}

void Run::simplify(int64_t Axis::* stride) {
  std::erase_if(axes, [](const Axis& axis) { return axis.count == 1; });
  std::ranges::sort(axes, std::greater(), stride);
  size_t kept = 0;
  for (const Axis inner : axes) {
    if (kept > 0 && axes[kept - 1].source_stride == inner.count * inner.source_stride &&
        axes[kept - 1].target_stride == inner.count * inner.target_stride) {
      axes[kept - 1] = {axes[kept - 1].count * inner.count, inner.source_stride,
                        inner.target_stride};
    } else {
      axes[kept++] = inner;
    }
  }
  axes.resize(kept);
  if (axes.empty()) axes.push_back({1, source_width(), target_width()});
}

}  // namespace reshard
