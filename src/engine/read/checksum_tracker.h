// Checks each source's CRC from the bytes that a job reads anyway, while they are in cache. Pieces
// may come from any thread, in any order, and more than once.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "core/source.h"

namespace reshard {

class ChecksumTracker {
 public:
  /// Offsets and sizes.
  using Ranges = std::vector<std::pair<int64_t, int64_t>>;

  /// What one tracker knows of a source, for another process's.
  struct Progress {
    Ranges summed;
    uint32_t crc = 0;
    int64_t read_bytes = 0;
  };

  /// With `on_mismatch`, a wrong sum goes there and is not thrown.
  explicit ChecksumTracker(std::function<void(const Error&)> on_mismatch = {})
      : on_mismatch_(std::move(on_mismatch)) {}

  /// Takes note of bytes just read through `reader`. Throws if they complete a source whose sum is
  /// wrong. Returns their own CRC, if it had to be computed.
  std::optional<uint32_t> record(const Source& source, Source::Reader& reader, int64_t offset,
                                 std::string_view bytes);

  /// The sources that were read in part.
  std::vector<const Source*> unfinished() const;
  /// Of those, the ones that were read so far that reading the rest is worth a check.
  std::vector<const Source*> worth_finishing() const;
  /// The ranges of `source` that were not read yet.
  Ranges gaps_in(const Source& source) const;

  Progress progress_of(const Source& source) const;
  /// Counts what another has read, and takes its sum unless they have read some of the same bytes.
  void absorb(const Source& source, const Progress& other);
  /// Leaves a source to the one that absorbs it.
  void forget(const Source& source);

  int64_t checked_bytes() const;
  /// Read from files, but from records that have no sum or that were needed only in small part.
  int64_t unchecked_bytes() const;

 private:
  struct Record {
    /// A source that was opened to lay out one file would otherwise end with that file.
    SourcePtr keep_alive;
    std::map<int64_t, int64_t> claimed;  ///< The end of each range, by its start.
    int64_t read_bytes = 0;
    int64_t summed_bytes = 0;
    uint32_t crc = 0;
  };

  static Ranges unclaimed(const Record& entry, int64_t begin, int64_t end);
  static Ranges claim(Record& entry, int64_t begin, int64_t end);
  void check(const Source& source, Source::Reader& reader, uint32_t crc) const;

  std::function<void(const Error&)> on_mismatch_;
  mutable std::mutex mutex_;
  std::unordered_map<const Source*, Record> records_;
  int64_t bytes_without_sum_ = 0;
};

}  // namespace reshard
