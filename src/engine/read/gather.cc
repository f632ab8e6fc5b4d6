#include "engine/read/gather.h"

#include <algorithm>

#include "engine/read/batches.h"
#include "engine/read/evaluator.h"
#include "kernels/compare.h"
#include "kernels/crc.h"
#include "kernels/strided_copy.h"

namespace reshard {
namespace {

/// Rows of this size are read straight into the target, since a call for each beats a copy.
constexpr int64_t kShortestDirectRow = 32768;

using Axes = std::span<const Run::Axis>;

/// Calls `visit(source offset, target offset)` for each position on `axes`, in order.
template <typename Visit>
void for_each_position(Axes axes, int64_t source, int64_t target, const Visit& visit) {
  if (axes.empty()) {
    visit(source, target);
    return;
  }
  for (int64_t i = 0; i < axes[0].count; ++i) {
    for_each_position(axes.subspan(1), source + (i * axes[0].source_stride),
                      target + (i * axes[0].target_stride), visit);
  }
}

bool can_read_in_place(const Run& run) {
  const Run::Axis& row = run.axes.back();
  const int64_t width = run.source_width();
  return run.steps.empty() && row.source_stride == width && row.target_stride == width &&
         (run.axes.size() == 1 || row.count * width >= kShortestDirectRow);
}

bool is_plain_copy(const Run& run) { return run.axes.size() == 1 && can_read_in_place(run); }

/// Extends `run` by `next` if both are plain copies and adjacent. A range of a matrix comes as the
/// end of a row, whole rows and the start of a row. One read and one CRC then serve all three.
bool try_to_append(Run& run, const Run& next) {
  const int64_t size_bytes = run.axes[0].count * run.source_width();
  const bool continues = next.source == run.source && next.stored_dtype == run.stored_dtype &&
                         next.source_offset == run.source_offset + size_bytes &&
                         next.target_offset == run.target_offset + size_bytes &&
                         is_plain_copy(run) && is_plain_copy(next);
  if (continues) run.axes[0].count += next.axes[0].count;
  return continues;
}

/// Whether a run can as well be read together with what lies around it in its source. That holds
/// for a small one, and for one without gaps that passes through scratch memory anyway.
bool can_share_a_read(const Run& run) {
  const int64_t span_bytes = run.source_end() - run.source_offset;
  const bool is_dense = span_bytes == run.numel() * run.source_width();
  return run.source->has_crc() && !run.source->is_sequential() &&
         (span_bytes <= kLargestSkippedGap || (is_dense && !can_read_in_place(run)));
}

}  // namespace

Gatherer::Gatherer(ChecksumTracker* tracker, int64_t scratch_bytes)
    : tracker_(tracker), scratch_bytes_(scratch_bytes) {}
Gatherer::Gatherer(Gatherer&& other) noexcept = default;
Gatherer& Gatherer::operator=(Gatherer&& other) noexcept = default;
Gatherer::~Gatherer() = default;

void Gatherer::gather(Run run, char* target) {
  run.simplify(&Run::Axis::source_stride);
  if (can_read_in_place(run)) {
    const size_t row_bytes = run.axes.back().count * run.source_width();
    for_each_position(
        Axes(run.axes).first(run.axes.size() - 1), run.source_offset, run.target_offset,
        [&](int64_t from, int64_t to) { read(*run.source, from, {target + to, row_bytes}); });
    return;
  }

  // The inner axes whose gaps are small are read as one span, once for each outer position.
  size_t outer_axes = run.axes.size();
  int64_t span_bytes = run.source_width();
  for (; outer_axes > 0; --outer_axes) {
    const Run::Axis& axis = run.axes[outer_axes - 1];
    if (axis.source_stride - span_bytes > kLargestSkippedGap) break;
    span_bytes += (axis.count - 1) * axis.source_stride;
  }
  int64_t total_bytes = span_bytes;
  for (const Run::Axis& axis : Axes(run.axes).first(outer_axes)) total_bytes *= axis.count;
  if (total_bytes <= scratch_bytes_) {
    gather_through_scratch(std::move(run), outer_axes, span_bytes, target);
    return;
  }

  // The run is too large for the scratch buffer, so it is cut along its outermost axis.
  const Run::Axis outer = run.axes[0];
  const int64_t share = divide_up(outer.count, divide_up(total_bytes, scratch_bytes_));
  for (int64_t done = 0; done < outer.count; done += share) {
    run.axes[0].count = std::min(share, outer.count - done);
    gather(run, target);
    run.source_offset += share * outer.source_stride;
    run.target_offset += share * outer.target_stride;
  }
}

void Gatherer::gather_through_scratch(Run run, size_t outer_axes, int64_t span_bytes,
                                      char* target) {
  const Bytes scratch = scratch_.take(scratch_bytes_);
  int64_t filled = 0;
  for_each_position(Axes(run.axes).first(outer_axes), run.source_offset, 0,
                    [&](int64_t from, int64_t /*to*/) {
                      read(*run.source, from, scratch.subspan(filled, span_bytes));
                      filled += span_bytes;
                    });
  run.source_offset = 0;
  for (size_t axis = outer_axes; axis-- > 0;) {
    run.axes[axis].source_stride = span_bytes;
    span_bytes *= run.axes[axis].count;
  }
  copy_strided(std::move(run), scratch.data(), target);
}

void Gatherer::gather_all(std::vector<Run> runs, char* target) {
  std::vector<std::pair<Extent, size_t>> order;
  order.reserve(runs.size());
  for (size_t i = 0; i < runs.size(); ++i) {
    runs[i].simplify(&Run::Axis::source_stride);
    if (order.empty() || !try_to_append(runs[order.back().second], runs[i]))
      order.emplace_back(Extent(), i);
  }
  for (auto& [extent, i] : order) extent = extent_of(runs[i]);
  // Streams stay apart from each other, and each is read from its front.
  std::ranges::sort(order, [&](const auto& left, const auto& right) {
    if (left.first.file != nullptr || right.first.file != nullptr) return left < right;
    return lies_before(runs[left.second], runs[right.second]);
  });
  // Neighbours in one record share a read. Apart, each would wait for the disk and add to a CRC.
  std::vector<Extent> extents;
  std::vector<SharedRead> reads;
  std::vector<Run*> sorted(order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    const Run& run = *(sorted[i] = &runs[order[i].second]);
    const int64_t end = run.source_end();
    if (i > 0 && run.source == sorted[i - 1]->source &&
        run.source_offset - reads.back().end <= kLargestSkippedGap &&
        std::max(end, reads.back().end) - reads.back().begin <= scratch_bytes_ &&
        can_share_a_read(run) && can_share_a_read(*sorted[i - 1])) {
      reads.back().runs = {reads.back().runs.data(), reads.back().runs.size() + 1};
      reads.back().end = std::max(reads.back().end, end);
      extents.back().end = std::max(extents.back().end, order[i].first.end);
    } else {
      reads.push_back({{&sorted[i], 1}, run.source_offset, end});
      extents.push_back(order[i].first);
    }
  }
  read_in_batches(extents, batch_, [&](size_t i) { gather(reads[i], target); });
}

void Gatherer::gather(const SharedRead& shared, char* target) {
  if (shared.runs.size() == 1) return gather(std::move(*shared.runs[0]), target);
  const Bytes scratch = scratch_.take(scratch_bytes_);
  read(*shared.runs[0]->source, shared.begin, scratch.first(shared.end - shared.begin));
  for (Run* run : shared.runs) {
    run->source_offset -= shared.begin;
    copy_strided(std::move(*run), scratch.data(), target);
  }
}

uint32_t Gatherer::crc_of_gathered(std::string_view bytes) const {
  const bool is_known =
      last_crc_ && bytes.data() == last_read_.data() && bytes.size() == last_read_.size();
  return is_known ? *last_crc_ : crc_of(bytes);
}

void Gatherer::gather_range(const Tensor& tensor, int64_t begin, int64_t end, char* target) {
  std::vector<Run> runs;
  tensor.visit_range(begin, end, 0, [&](Run run) { runs.push_back(std::move(run)); });
  gather_all(std::move(runs), target);
}

void Gatherer::sum(const Source& source, int64_t offset, int64_t size) {
  const Bytes scratch = scratch_.take(scratch_bytes_);
  for (int64_t done = 0; done < size; done += scratch_bytes_) {
    read(source, offset + done, scratch.first(std::min(scratch_bytes_, size - done)));
  }
}

void Gatherer::read(const Source& source, int64_t offset, Bytes into) {
  if (source.computation() != nullptr) {
    last_crc_.reset();
    if (!evaluator_) evaluator_ = std::make_unique<Evaluator>(tracker_, scratch_bytes_);
    evaluator_->evaluate(source, offset, into);
    return;
  }
  const auto place =
      std::ranges::find(open_.begin(), open_.end() - 1, &source, &OpenSource::source);
  std::rotate(open_.begin(), place, place + 1);
  if (open_[0].source != &source) {
    open_[0] = {};  // First, so that one more decompressor is never in memory.
    open_[0] = {&source, source.open()};
  }
  Source::Reader& reader = *open_[0].reader;
  reader.read(offset, into);
  last_read_ = {into.data(), into.size()};
  if (tracker_ != nullptr) last_crc_ = tracker_->record(source, reader, offset, last_read_);
}

bool lies_before(const Run& left, const Run& right) {
  if (left.source == right.source) return left.source_offset < right.source_offset;
  return std::pair(left.source->file_position(), left.source) <
         std::pair(right.source->file_position(), right.source);
}

std::string read_bytes(const Tensor& tensor) {
  constexpr int64_t kLargestSmallTensor = int64_t{64} << 20;
  if (tensor.size_bytes() > kLargestSmallTensor) {
    throw Malformed("expected a small tensor, found {}", tensor.describe());
  }
  std::string bytes(tensor.size_bytes(), '\0');
  ChecksumTracker tracker;
  Gatherer(&tracker).gather_range(tensor, 0, tensor.numel(), bytes.data());
  return bytes;
}

std::vector<double> read_numbers(const Tensor& tensor) {
  if (!is_real(tensor.dtype()))
    throw Malformed("expected real numbers, found {}", tensor.describe());
  const std::string bytes = read_bytes(tensor);
  std::vector<double> numbers(tensor.numel());
  to_numbers({tensor.dtype(), bytes}, numbers.data());
  return numbers;
}

}  // namespace reshard
