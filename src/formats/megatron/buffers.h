// The flat buffers of the distributed optimizer, as gathered over the data-parallel ranks.
//
// Each virtual stage has one for each dtype. Parameters lie in it from the last to the first, each
// at a multiple of 64 elements from the start of its bucket. Buckets follow each other without a
// gap, and an embedding that two stages share has its own. Quantized weights count as uint8.
#pragma once

#include "formats/megatron/optimizer.h"

namespace reshard {

class FlatBuffer {
 public:
  /// Whether the job kept a parameter of the chunk with this number in 8 or 4 bits.
  using QuantizedTest = std::function<bool(size_t chunk, const Parameter&)>;

  /// The buffers of one rank's optimizer. They point into `chunks`, which must outlive them.
  static std::vector<FlatBuffer> of(Chunks& chunks, Scope scope, EmbeddingRepeat repeat,
                                    const QuantizedTest& is_quantized = {});

  int64_t numel() const { return numel_; }
  DType dtype() const { return dtype_; }
  /// Whether the offsets stay the same however overlap_grad_reduce divides the buffer into buckets.
  bool is_same_in_any_buckets() const;

  /// Gives each parameter its part of `flats`. "param" is the master copy, and the rest are slots.
  void assign(std::span<const NamedTensor> flats, const Settings& args,
              const std::string& where) const;
  /// Makes those flat tensors from the parameters' master copies and slots.
  std::vector<NamedTensor> collect() const;

 private:
  void place(Parameter& parameter, bool has_own_bucket);
  /// The reason, for a message. It is empty if all offsets are certain.
  std::string why_offsets_are_uncertain(const Settings& args) const;

  DType dtype_ = DType::kFloat32;
  std::vector<std::pair<Parameter*, int64_t>> offsets_;
  int64_t bucket_start_ = 0;
  int64_t numel_ = 0;
};

}  // namespace reshard
