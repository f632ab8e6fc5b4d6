#include "engine/read/evaluator.h"

#include <cstring>

namespace reshard {

void Evaluator::evaluate(const Source& source, int64_t offset, Bytes into) {
  computation_ = source.computation();
  const std::vector<Tensor>& operands = computation_->operands;
  if (source.is_sequential()) gatherer_.keep_open(operands.size());
  if (buffers_.size() < operands.size()) buffers_.resize(operands.size());

  const int64_t width = width_of(computation_->dtype);
  int64_t operand_widths = 0;
  for (const Tensor& operand : operands) operand_widths += width_of(operand.dtype());
  const int64_t at_once = std::max<int64_t>(
      1, scratch_bytes_ / std::max(width, computation_->is_elementwise ? operand_widths : 0));
  const bool is_aligned = std::bit_cast<uintptr_t>(into.data()) % width == 0;
  const int64_t numel = std::ssize(into) / width;
  for (int64_t done = 0; done < numel; done += at_once) {
    const int64_t begin = (offset / width) + done;
    const int64_t count = std::min(at_once, numel - done);
    char* place = into.data() + (done * width);
    char* result = is_aligned ? place : aligned_.take(count * width).data();
    computation_->formula(*this, begin, begin + count, result);
    if (!is_aligned) std::memcpy(place, result, count * width);
    trim_cache(std::min<size_t>(std::exchange(asked_for_, 0), operands.size()));
  }
}

void Evaluator::read_into(size_t operand, int64_t begin, int64_t end, void* target) {
  gatherer_.gather_range(computation_->operands.at(operand), begin, end,
                         static_cast<char*>(target));
}

const void* Evaluator::read_bytes(size_t operand, int64_t begin, int64_t end) {
  const int64_t width = width_of(computation_->operands.at(operand).dtype());
  char* memory = buffers_[operand].take((end - begin) * width).data();
  read_into(operand, begin, end, memory);
  return memory;
}

const void* Evaluator::cached_bytes(size_t operand, int64_t begin, int64_t end) {
  const std::shared_ptr entry = computation_->cache->find_or_add(operand, begin, end);
  // What is no longer needed goes first, so that the new range can have its memory.
  if (std::erase(held_, entry) == 0) trim_cache(asked_for_);
  held_.push_back(entry);
  ++asked_for_;
  const std::scoped_lock lock(entry->mutex);
  if (!entry->is_filled) {
    entry->size_bytes = (end - begin) * width_of(computation_->operands.at(operand).dtype());
    read_into(operand, begin, end, entry->buffer.take(entry->size_bytes).data());
    entry->is_filled = true;
  }
  return entry->buffer.take(entry->size_bytes).data();
}

void Evaluator::trim_cache(size_t needed) {
  // A fused tensor takes its rows from a few computed ones in turn, so more than one is kept.
  constexpr size_t kMostEntries = 8;
  constexpr int64_t kMostBytes = int64_t{1} << 20;
  int64_t held_bytes = 0;
  for (const auto& entry : held_) held_bytes += entry->size_bytes;
  while (held_.size() > needed && (held_.size() > kMostEntries || held_bytes > kMostBytes)) {
    held_bytes -= held_.front()->size_bytes;
    held_.pop_front();
  }
}

}  // namespace reshard
