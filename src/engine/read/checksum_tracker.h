// Checks each source's CRC from the bytes that a job reads anyway, while they are in cache. Pieces
// may come from any thread, in any order, and more than once.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "core/source.h"
#include "engine/ranks/process_group.h"

namespace reshard {

class ChecksumTracker {
 public:
  /// Ranges of bytes, each as an offset and a size.
  using Ranges = std::vector<std::pair<int64_t, int64_t>>;

  /// A wrong CRC is passed to `on_mismatch` if that is given, and is thrown otherwise.
  explicit ChecksumTracker(std::function<void(const Error&)> on_mismatch = {})
      : on_mismatch_(std::move(on_mismatch)) {}

  /// Adds bytes that were just read through `reader`, and checks the source if they complete it.
  /// Returns the CRC of `bytes` alone, if that was computed on the way.
  std::optional<uint32_t> record(const Source& source, Source::Reader& reader, int64_t offset,
                                 std::string_view bytes);

  /// The sources that were read in part.
  std::vector<const Source*> unfinished() const;
  /// The unfinished sources of which so little is left that it is worth reading for the check.
  std::vector<const Source*> worth_finishing() const;
  /// The ranges of `source` that were not read yet.
  Ranges gaps_in(const Source& source) const;

  /// Where several ranks have each read a part of a source, hands all their partial CRCs to one of
  /// them. The group then checks what one process would, without reading anything twice. Every rank
  /// must call this, and no thread may be reading meanwhile.
  void share_among(const ProcessGroup& processes);

  int64_t checked_bytes() const;
  /// The bytes read from files that no CRC covers: their source has none, or was not finished.
  int64_t unchecked_bytes() const;

 private:
  struct Record {
    /// Without this, a source that was opened to lay out one output would be freed with it.
    SourcePtr keep_alive;
    std::map<int64_t, int64_t> claimed;  ///< The end of each range, by its start.
    int64_t read_bytes = 0;
    int64_t summed_bytes = 0;
    uint32_t crc = 0;
  };

  /// Adds another rank's record to this one's. Its CRC is left out if both read the same bytes.
  void merge(const Source& source, const Record& other);
  static Ranges unclaimed(const Record& entry, int64_t begin, int64_t end);
  static Ranges claim(Record& entry, int64_t begin, int64_t end);
  void check(const Source& source, Source::Reader& reader, uint32_t crc) const;
  void report(const Error& mismatch) const;

  std::function<void(const Error&)> on_mismatch_;
  mutable std::mutex mutex_;
  std::unordered_map<const Source*, Record> records_;
  std::atomic<int64_t> bytes_without_sum_ = 0;
  std::atomic<int64_t> bytes_of_checked_items_ = 0;
};

}  // namespace reshard
