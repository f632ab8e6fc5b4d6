// Where stored bytes come from. The core knows no container: files, zip records and compressed
// streams all implement this.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/buffer.h"

namespace reshard {

struct Computation;

class Source : public std::enable_shared_from_this<Source> {
 public:
  /// One thread's access to a source.
  class Reader {
   public:
    virtual ~Reader() = default;
    /// Fills all of `into`, or throws.
    virtual void read(int64_t offset, Bytes into) = 0;
    /// The CRC-32 that the container records for the whole source. Requires `has_crc()`.
    virtual uint32_t stored_crc() { return 0; }
  };

  /// Where the bytes lie, so that reads can be put in disk order.
  struct FilePosition {
    const Source* file = nullptr;  ///< Null for memory.
    int64_t offset = 0;
    auto operator<=>(const FilePosition&) const = default;
  };

  virtual ~Source() = default;

  virtual std::unique_ptr<Reader> open() const = 0;
  /// For messages: the file, and the place in it.
  virtual std::string name() const = 0;
  virtual int64_t size_bytes() const = 0;
  virtual FilePosition file_position() const { return {}; }
  virtual bool has_crc() const { return false; }
  /// Whether reading backwards means starting again, as in a compressed stream.
  virtual bool is_sequential() const { return false; }
  /// Set if its bytes are not stored, but worked out from other tensors. It cannot be opened then.
  virtual const Computation* computation() const { return nullptr; }

  /// Throws if the source is a file that is no longer the one that was opened.
  virtual void require_unchanged() const {}

  /// For headers: one read, checked against the size.
  std::string read(int64_t offset, int64_t size) const;
};

/// Some bytes of a file.
struct Extent {
  const Source* file = nullptr;  ///< Null if they lie in none.
  int64_t begin = 0;
  int64_t end = 0;
  auto operator<=>(const Extent&) const = default;
};

using SourcePtr = std::shared_ptr<const Source>;

SourcePtr memory_source(std::string bytes, std::string name = "memory");

/// The caller's memory, which must outlive the source.
SourcePtr borrowed_source(std::string_view bytes);

/// `size` bytes of `whole` from `offset`; `label` says what they are. Throws if they are not all
/// there.
SourcePtr range_of(SourcePtr whole, int64_t offset, int64_t size, std::string label);

/// Throws unless `source` holds the range. `what` names it for the message.
void require_range(const Source& source, int64_t offset, int64_t size, std::string_view what);

}  // namespace reshard
