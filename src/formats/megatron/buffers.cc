#include "formats/megatron/buffers.h"

#include <algorithm>
#include <ranges>

#include "formats/megatron/masters.h"
#include "models/megatron/names.h"
#include "models/megatron/order.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr int64_t kAlignment = 64;
constexpr std::string_view kMaster = "param";

}  // namespace

std::vector<FlatBuffer> FlatBuffer::of(Chunks& chunks, Scope scope, EmbeddingRepeat repeat,
                                       const QuantizedTest& is_quantized) {
  std::vector<FlatBuffer> buffers;
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    std::vector<std::pair<DType, std::vector<Parameter*>>> by_dtype;
    for (Parameter& parameter : chunks[chunk]) {
      if (!parameter.weight || !is_in(scope, parameter)) continue;
      const DType dtype = is_quantized && is_quantized(chunk, parameter)
                              ? DType::kUInt8
                              : parameter.weight->dtype();
      auto same = std::ranges::find(by_dtype, dtype, [](const auto& one) { return one.first; });
      if (same == by_dtype.end()) same = by_dtype.insert(same, {dtype, {}});
      same->second.push_back(&parameter);
    }
    for (const auto& [dtype, members] : by_dtype) {
      FlatBuffer& buffer = buffers.emplace_back();
      buffer.dtype_ = dtype;
      for (Parameter* member : std::views::reverse(members)) {
        const bool is_head = repeat == EmbeddingRepeat::kAsHead && is_output_layer(member->name);
        buffer.place(*member, is_head || (repeat != EmbeddingRepeat::kNone &&
                                          is_word_embedding(member->name)));
      }
    }
  }
  return buffers;
}

void FlatBuffer::place(Parameter& parameter, bool has_own_bucket) {
  const int64_t offset = bucket_start_ + round_up(numel_ - bucket_start_, kAlignment);
  offsets_.emplace_back(&parameter, offset);
  numel_ = checked_add(offset, numel_of(shape_of(parameter)));
  if (has_own_bucket) bucket_start_ = numel_;
}

bool FlatBuffer::is_same_in_any_buckets() const {
  return std::ranges::all_of(offsets_, [](const auto& placed) {
    return numel_of(shape_of(*placed.first)) % kAlignment == 0;
  });
}

std::string FlatBuffer::why_offsets_are_uncertain(const Settings& args) const {
  for (const auto& [parameter, offset] : offsets_) {
    if (!has_known_position(parameter->name))
      return formatted("the position of '{}' is not known", parameter->name);
  }
  if (args.is_set("overlap_grad_reduce") && !is_same_in_any_buckets())
    return "overlap_grad_reduce has cut it into buckets of unknown sizes";
  return "";
}

void FlatBuffer::assign(std::span<const NamedTensor> flats, const Settings& args,
                        const std::string& where) const {
  const auto mismatch = [&](std::string_view problem) {
    return ambiguous("{}: the optimizer's buffer for '{}' and the like {}, so it cannot be placed",
                     where, offsets_[0].first->name, problem)
        .with_cause(Cause::kUnreadableOptimizer);
  };
  if (std::ranges::find(flats, kMaster, &NamedTensor::name) == flats.end())
    throw mismatch("has no master weights to check");
  for (const auto& [slot, flat] : flats) {
    if (flat.shape() != Dims{numel_})
      throw mismatch(
          formatted("is {}, where the weights need {} elements", flat.describe(), numel_));
  }
  std::vector<Parameter*> members;
  for (const auto& [parameter, offset] : offsets_) {
    const Dims& shape = shape_of(*parameter);
    for (const auto& [slot, flat] : flats) {
      Tensor own = flat.narrow(0, offset, numel_of(shape)).reshape(shape);
      if (slot == kMaster) {
        parameter->master = std::move(own);
      } else {
        parameter->slots.push_back({slot, std::move(own)});
      }
    }
    parameter->optimizer_name = parameter->name;
    members.push_back(parameter);
  }

  if (!rebuild_masters(members, args, where)) {
    for (Parameter* member : members) check_against_master(*member, where, dtype_ == DType::kUInt8);
  } else if (const std::string doubt = why_offsets_are_uncertain(args); !doubt.empty()) {
    // Any remainder fits any weight, so a wrong place would not show.
    throw mismatch("has only remainders of the master weights, and " + doubt);
  }
}

std::vector<NamedTensor> FlatBuffer::collect() const {
  const auto flat_of = [&](std::string_view slot) {
    std::vector<Tensor> pieces;
    int64_t end = 0;
    for (const auto& [parameter, offset] : offsets_) {
      const std::optional<Tensor> own =
          slot == kMaster ? parameter->master : find_slot(*parameter, slot);
      if (!own) throw Malformed("the optimizer has no {} for '{}'", slot, parameter->name);
      pieces.push_back(Tensor::zeros(own->dtype(), {offset - end}));
      pieces.push_back(own->flatten());
      end = offset + own->numel();
    }
    return NamedTensor{std::string(slot), Tensor::concatenate(pieces, 0)};
  };
  std::vector<NamedTensor> flats{flat_of(kMaster)};
  for (const auto& [slot, tensor] : offsets_[0].first->slots) {
    if (tensor.rank() > 0) flats.push_back(flat_of(slot));
  }
  return flats;
}

}  // namespace reshard
