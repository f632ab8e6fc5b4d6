// Turns runs into reads. This is the only code that fetches tensor bytes.
#pragma once

#include "core/tensor.h"
#include "engine/read/checksum_tracker.h"

namespace reshard {

class Evaluator;

/// Reads runs into memory for one thread. The sources must outlive it.
class Gatherer {
 public:
  /// `tracker` is null if no CRCs are checked. `scratch_bytes` must hold at least one element.
  explicit Gatherer(ChecksumTracker* tracker, int64_t scratch_bytes = kWindowBytes);
  Gatherer(Gatherer&& other) noexcept;
  Gatherer& operator=(Gatherer&& other) noexcept;
  ~Gatherer();

  /// Keeps at least this many sources open, so that reading as many streams in turn restarts none.
  void keep_open(size_t sources) { open_.resize(std::max(open_.size(), sources)); }

  /// Fills the run's places in `target`, reading its source from front to back.
  void gather(Run run, char* target);

  /// Gathers many runs, and reads them in disk order.
  void gather_all(std::vector<Run> runs, char* target);

  /// The CRC-32 of bytes that were just gathered. It reuses the tracker's result where it can.
  uint32_t crc_of_gathered(std::string_view bytes) const;

  /// Gathers the elements `begin` to `end` of `tensor`, in row-major order.
  void gather_range(const Tensor& tensor, int64_t begin, int64_t end, char* target);

  /// Reads bytes only for the sake of their checksum.
  void sum(const Source& source, int64_t offset, int64_t size);

 private:
  /// Runs of one source, and the bytes of it that they span.
  struct SharedRead {
    std::span<Run*> runs;
    int64_t begin = 0;
    int64_t end = 0;
  };

  void gather(const SharedRead& shared, char* target);
  void gather_through_scratch(Run run, size_t outer_axes, int64_t span_bytes, char* target);
  void read(const Source& source, int64_t offset, Bytes into);

  struct OpenSource {
    const Source* source = nullptr;
    std::unique_ptr<Source::Reader> reader;
  };

  ChecksumTracker* tracker_;
  int64_t scratch_bytes_;
  Buffer scratch_;
  Buffer batch_;
  /// It is made for the first computed source.
  std::unique_ptr<Evaluator> evaluator_;
  /// What the last read filled, and the CRC of that if the tracker took it.
  std::string_view last_read_;
  std::optional<uint32_t> last_crc_;
  /// The last sources read, latest first. With two, comparing streams restarts neither.
  std::vector<OpenSource> open_ = std::vector<OpenSource>(2);
};

/// Orders runs so that each file is visited once, from front to back.
bool lies_before(const Run& left, const Run& right);

/// Reads a small tensor, such as a counter that planning needs, and checks its CRC.
std::string read_bytes(const Tensor& tensor);

/// The values of a small tensor of any real type.
std::vector<double> read_numbers(const Tensor& tensor);

}  // namespace reshard
