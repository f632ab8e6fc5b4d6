// Turns runs into reads. This is the only code that fetches tensor bytes.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/tensor.h"
#include "engine/checksum_ledger.h"

namespace reshard {

/// About what stays in a core's cache between being read and being written.
inline constexpr int64_t kWindowBytes = int64_t{256} << 10;

/// Uninitialized memory that grows on demand, so that what a job never needs is never resident.
class Buffer {
 public:
  Bytes take(int64_t size_bytes);

 private:
  struct Free {
    void operator()(char* memory) const;
  };
  std::unique_ptr<char, Free> memory_;
  int64_t capacity_ = 0;
};

/// One thread's means of reading. Sources must outlive it.
class Gatherer {
 public:
  /// `ledger` may be null. `scratch_bytes` must hold one element.
  explicit Gatherer(ChecksumLedger* ledger, int64_t scratch_bytes = kWindowBytes)
      : ledger_(ledger), scratch_bytes_(scratch_bytes) {}

  /// Fills the run's places in `target`, reading its source from front to back. Returns the number
  /// of values that overflowed in a cast.
  int64_t gather(Run run, char* target);

  /// Elements `begin` to `end` of `tensor`, in row-major order. Returns the same.
  int64_t gather_range(const Tensor& tensor, int64_t begin, int64_t end, char* target);

  /// Reads bytes only for the sake of their checksum.
  void sum(const Source& source, int64_t offset, int64_t size);

 private:
  int64_t gather_through_scratch(Run run, size_t outer_axes, int64_t span_bytes, char* target);
  int64_t gather_in_parts(Run run, int64_t parts, char* target);
  void read(const Source& source, int64_t offset, Bytes into);

  struct OpenSource {
    const Source* source = nullptr;
    std::unique_ptr<Source::Reader> reader;
  };

  ChecksumLedger* ledger_;
  int64_t scratch_bytes_;
  Buffer scratch_;
  /// The latest first. Two, so that comparing two compressed streams restarts neither.
  std::array<OpenSource, 2> open_;
};

/// Orders runs so that each file is visited once, from front to back.
bool lies_before(const Run& left, const Run& right);

/// A small tensor's bytes, with checksums checked: for counters that planning needs.
std::string read_bytes(const Tensor& tensor);

/// The values of a small tensor of any real type.
std::vector<double> read_numbers(const Tensor& tensor);

}  // namespace reshard
