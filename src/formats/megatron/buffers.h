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

  /// `chunks` must outlive them.
  static std::vector<FlatBuffer> of(Chunks& chunks, Scope scope, bool shares_embedding,
                                    const QuantizedTest& is_quantized = {});

  int64_t numel() const { return numel_; }
  DType dtype() const { return dtype_; }
  /// Whether any other division into buckets, as overlap_grad_reduce makes, gives the same.
  bool is_same_in_any_buckets() const;

  /// Gives the parameters their parts of "param", which is the master copy, and of the slots.
  void deal(std::span<const NamedTensor> flats, const Settings& args,
            const std::string& where) const;
  /// The inverse.
  std::vector<NamedTensor> collect() const;

 private:
  void place(Parameter& parameter, bool has_own_bucket);
  /// Why the place of some parameter is not certain, or nothing if all are.
  std::string doubt_of_places(const Settings& args) const;

  DType dtype_ = DType::kFloat32;
  std::vector<std::pair<Parameter*, int64_t>> offsets_;
  int64_t bucket_start_ = 0;
  int64_t numel_ = 0;
};

}  // namespace reshard
