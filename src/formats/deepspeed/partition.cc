#include "formats/deepspeed/partition.h"

#include <algorithm>

namespace reshard::deepspeed {
namespace {

using Slices = std::shared_ptr<const std::vector<Tensor>>;

/// A flattened parameter of stage 3, which lies in the same range of every rank's slice. With a
/// piece for each rank, a thousand parameters on a thousand ranks would take a gigabyte.
class EqualShares final : public Recipe {
 public:
  EqualShares(Slices slices, int64_t offset, int64_t numel)
      : Recipe(slices->front().dtype(), {numel}),
        slices_(std::move(slices)),
        offset_(offset),
        share_(divide_up(numel, std::ssize(*slices_))) {
    inherit_from(*slices_);
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    visit_range(box.origin[0], box.end(0), RangePlacement::of(placement), visit);
  }
  void visit_range(int64_t begin, int64_t end, const RangePlacement& placement,
                   const RunVisitor& visit) const override {
    for (int64_t at = begin, count = 0; at < end; at += count) {
      const int64_t first = offset_ + (at % share_);
      count = std::min(share_ - (at % share_), end - at);
      (*slices_)[at / share_].recipe().visit_range(first, first + count,
                                                   placement.after(at - begin), visit);
    }
  }
  std::span<const Tensor> inputs() const override { return *slices_; }

 private:
  Slices slices_;
  int64_t offset_;
  int64_t share_;
};

/// The reverse: one rank's slice in stage 3, which has its padded share of each parameter.
class SliceOfShares final : public Recipe {
 public:
  /// `offsets` has the start of each parameter's share within the slice.
  SliceOfShares(std::span<const Tensor> parameters, Dims offsets, int64_t numel, int64_t rank)
      : Recipe(parameters.front().dtype(), {numel}),
        parameters_(parameters.begin(), parameters.end()),
        offsets_(std::move(offsets)),
        rank_(rank),
        padding_(Tensor::zeros(dtype(), {numel})) {
    offsets_.push_back(numel);
    inherit_from(parameters_);
  }

  void visit_runs(const Box& box, const Placement& placement,
                  const RunVisitor& visit) const override {
    visit_range(box.origin[0], box.end(0), RangePlacement::of(placement), visit);
  }
  void visit_range(int64_t begin, int64_t end, const RangePlacement& placement,
                   const RunVisitor& visit) const override {
    size_t i = std::ranges::upper_bound(offsets_, begin) - offsets_.begin() - 1;
    for (int64_t at = begin; at < end; ++i) {
      const int64_t share = offsets_[i + 1] - offsets_[i];
      const int64_t first = (share * rank_) + at - offsets_[i];
      const int64_t count = std::min(offsets_[i + 1], end) - at;
      const int64_t held = std::clamp<int64_t>(parameters_[i].numel() - first, 0, count);
      if (held > 0)
        parameters_[i].recipe().visit_range(first, first + held, placement.after(at - begin),
                                            visit);
      if (held < count)
        padding_.recipe().visit_range(held, count, placement.after(at + held - begin), visit);
      at += count;
    }
  }
  std::span<const Tensor> inputs() const override { return parameters_; }

 private:
  std::vector<Tensor> parameters_;
  Dims offsets_;
  int64_t rank_;
  Tensor padding_;
};

}  // namespace

Partition::Partition(Dims numels, const Dims& gaps, int64_t ranks, bool is_stage3)
    : numels_(std::move(numels)), is_stage3_(is_stage3) {
  if (!gaps.empty() && (gaps.size() != numels_.size() || std::ranges::min(gaps) < 0))
    throw Malformed("its alignment gaps do not fit its parameters");
  for (size_t i = 0; i < numels_.size(); ++i) {
    offsets_.push_back(total_);
    total_ = checked_add(total_, is_stage3 ? divide_up(numels_[i], ranks)
                                           : checked_add(numels_[i], gaps.empty() ? 0 : gaps[i]));
  }
  slice_numel_ = is_stage3 ? total_ : checked_multiply(2, divide_up(total_, 2 * ranks));
}

int64_t Partition::used_numel(int64_t rank) const {
  return is_stage3_ ? total_ : std::clamp<int64_t>(total_ - (rank * slice_numel_), 0, slice_numel_);
}

std::pair<int64_t, int64_t> Partition::fragment(size_t parameter, int64_t rank) const {
  const int64_t start = offsets_[parameter] - (rank * slice_numel_);
  const int64_t begin = std::clamp<int64_t>(start, 0, slice_numel_);
  return {begin, std::clamp<int64_t>(start + numels_[parameter], 0, slice_numel_) - begin};
}

std::vector<Tensor> Partition::join(std::span<const Tensor> slices) const {
  if (is_stage3_) return join_shares(slices);
  std::vector<Tensor> parameters;
  for (size_t i = 0; i < numels_.size(); ++i) {
    const int64_t numel = numels_[i];
    std::vector<Piece> pieces;
    int64_t rank = numel == 0 ? 0 : offsets_[i] / slice_numel_;
    for (int64_t done = 0; done < numel; ++rank) {
      const auto [begin, length] = fragment(i, rank);
      pieces.push_back({{done}, slices[rank].narrow(0, begin, length)});
      done += length;
    }
    parameters.push_back(Tensor::from_pieces(slices[0].dtype(), {numel}, std::move(pieces)));
  }
  return parameters;
}

std::vector<Tensor> Partition::join_shares(std::span<const Tensor> slices) const {
  for (const Tensor& slice : slices) {
    if (slice.dtype() != slices[0].dtype() || slice.rank() != 1 || slice.numel() < total_) {
      throw Malformed("a rank's slice is {}, and should be {}[{}]", slice.describe(),
                      name_of(slices[0].dtype()), total_);
    }
  }
  const Slices shared = std::make_shared<std::vector<Tensor>>(slices.begin(), slices.end());
  std::vector<Tensor> parameters;
  parameters.reserve(numels_.size());
  for (size_t i = 0; i < numels_.size(); ++i)
    parameters.emplace_back(std::make_shared<EqualShares>(shared, offsets_[i], numels_[i]));
  return parameters;
}

Tensor Partition::slice_of(std::span<const Tensor> parameters, int64_t rank) const {
  const DType dtype = parameters.front().dtype();
  for (const Tensor& parameter : parameters) {
    if (parameter.dtype() != dtype && parameter.numel() > 0)
      throw Malformed("{} cannot lie in a flat tensor of {}", parameter.describe(), name_of(dtype));
  }
  if (is_stage3_)
    return Tensor(std::make_shared<SliceOfShares>(parameters, offsets_, slice_numel_, rank));
  std::vector<Piece> pieces;
  int64_t filled = 0;
  const auto pad_to = [&](int64_t end) {
    if (end > filled) pieces.push_back({{filled}, Tensor::zeros(dtype, {end - filled})});
  };
  for (size_t i = 0; i < numels_.size(); ++i) {
    const int64_t first = std::max<int64_t>(0, (rank * slice_numel_) - offsets_[i]);
    const auto [begin, length] = fragment(i, rank);
    if (length <= 0) continue;
    pad_to(begin);
    pieces.push_back({{begin}, parameters[i].flatten().narrow(0, first, length)});
    filled = begin + length;
  }
  pad_to(slice_numel_);
  return Tensor::from_pieces(dtype, {slice_numel_}, std::move(pieces));
}

std::vector<size_t> round_robin_order(size_t parameters, int64_t ranks) {
  std::vector<size_t> order;
  for (size_t first = 0; first < std::min<size_t>(ranks, parameters); ++first) {
    for (size_t i = first; i < parameters; i += ranks) order.push_back(i);
  }
  return order;
}

std::vector<size_t> sub_group_lengths(const Dims& numels, int64_t ranks, int64_t sub_group_size) {
  std::vector<size_t> lengths;
  int64_t filled = sub_group_size;
  for (const int64_t numel : numels) {
    if (filled >= sub_group_size) {
      lengths.push_back(0);
      filled = 0;
    }
    ++lengths.back();
    filled += divide_up(numel, ranks);
  }
  return lengths;
}

}  // namespace reshard::deepspeed
