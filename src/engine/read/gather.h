// Turns runs into reads. This is the only code that fetches tensor bytes.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "base/buffer.h"
#include "core/tensor.h"
#include "engine/read/checksum_tracker.h"

namespace reshard {

/// One thread's means of reading. Sources must outlive it.
class Gatherer {
 public:
  /// `tracker` may be null. `scratch_bytes` must hold one element.
  explicit Gatherer(ChecksumTracker* tracker, int64_t scratch_bytes = kWindowBytes)
      : tracker_(tracker), scratch_bytes_(scratch_bytes) {}

  /// Fills the run's places in `target`, reading its source from front to back.
  void gather(Run run, char* target);

  /// The same for many runs, which are read in the order of the disk.
  void gather_all(std::vector<Run> runs, char* target);

  /// The CRC-32 of a part of the target that was just filled. Checking its source may have given
  /// it.
  uint32_t crc_of_gathered(std::string_view bytes) const;

  /// Elements `begin` to `end` of `tensor`, in row-major order.
  void gather_range(const Tensor& tensor, int64_t begin, int64_t end, char* target);

  /// Reads bytes only for the sake of their checksum.
  void sum(const Source& source, int64_t offset, int64_t size);

 private:
  void gather_through_scratch(Run run, size_t outer_axes, int64_t span_bytes, char* target);
  void gather_in_parts(Run run, int64_t parts, char* target);
  void read(const Source& source, int64_t offset, Bytes into);
  void compute(const Computation& computation, int64_t offset, Bytes into);

  struct OpenSource {
    const Source* source = nullptr;
    std::unique_ptr<Source::Reader> reader;
  };

  ChecksumTracker* tracker_;
  int64_t scratch_bytes_;
  Buffer scratch_;
  Buffer batch_;
  /// For computed sources: the elements of the operands, and what reads them.
  Buffer operands_;
  std::unique_ptr<Gatherer> of_operands_;
  /// What the last read filled, and the CRC of that if the tracker took it.
  std::string_view last_read_;
  std::optional<uint32_t> last_crc_;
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
