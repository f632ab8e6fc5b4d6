// Where stored bytes come from. The core knows no container: files, zip records and compressed
// streams all implement Source.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/buffer.h"

namespace reshard {

struct Computation;
class Error;
class Source;

/// Some bytes of a file.
struct Extent {
  const Source* file = nullptr;  ///< Null if they lie in none.
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size_bytes() const { return end - begin; }
  bool is_remote() const;
  auto operator<=>(const Extent&) const = default;
};

/// A sequence of bytes of known size. Threads share it, and each reads through its own Reader.
class Source : public std::enable_shared_from_this<Source> {
 public:
  /// What a reader found when it checked an item by itself.
  struct ItemCheck {
    bool has_crc = false;
    const Error* mismatch = nullptr;
  };

  /// One thread's access to a source.
  class Reader {
   public:
    virtual ~Reader() = default;
    /// Fills all of `into`, or throws.
    virtual void read(int64_t offset, Bytes into) = 0;
    /// The CRC-32 that the container records for the whole source. Requires `has_crc()`.
    virtual uint32_t stored_crc() { return 0; }
    /// A source of small items reads each one whole, and checks it. This is the last read's result.
    virtual std::optional<ItemCheck> last_check() const { return std::nullopt; }
  };

  /// Where the bytes lie, so that reads can be put in disk order.
  struct FilePosition {
    const Source* file = nullptr;  ///< Null for memory.
    int64_t offset = 0;
    auto operator<=>(const FilePosition&) const = default;
  };

  virtual ~Source() = default;

  virtual std::unique_ptr<Reader> open() const = 0;
  /// Names the file, and the place in it, for messages.
  virtual std::string name() const = 0;
  virtual int64_t size_bytes() const = 0;
  virtual FilePosition file_position() const { return {}; }
  /// For a source of small items, where the one that has the byte at `offset` lies.
  virtual Extent item_at(int64_t /*offset*/) const { return {}; }
  /// Whether this is a file for which each read is a slow request.
  virtual bool is_remote() const { return false; }
  virtual bool has_crc() const { return false; }
  /// Whether reading backwards means starting again, as in a compressed stream.
  virtual bool is_sequential() const { return false; }
  /// The memory that a thread holds while it reads a computed source, beyond its usual buffers.
  virtual int64_t cached_bytes() const { return 0; }
  /// Non-null if the bytes are computed from other tensors. Such a source cannot be opened.
  virtual const Computation* computation() const { return nullptr; }

  /// Throws if the source is a file that is no longer the one that was opened.
  virtual void require_unchanged() const {}

  /// Reads a small range, such as a header. Throws if the range lies outside the source.
  std::string read(int64_t offset, int64_t size) const;
};

/// Makes a Reader of two functions, which do what its `read` and `stored_crc` do.
template <typename Read>
std::unique_ptr<Source::Reader> make_reader(Read read, std::function<uint32_t()> crc = {}) {
  struct Adapter final : Source::Reader {
    Adapter(Read reads, std::function<uint32_t()> gets_crc)
        : read_bytes(std::move(reads)), get_crc(std::move(gets_crc)) {}
    void read(int64_t offset, Bytes into) override { read_bytes(offset, into); }
    uint32_t stored_crc() override { return get_crc ? get_crc() : 0; }

    Read read_bytes;
    std::function<uint32_t()> get_crc;
  };
  return std::make_unique<Adapter>(std::move(read), std::move(crc));
}

using SourcePtr = std::shared_ptr<const Source>;

SourcePtr memory_source(std::string bytes, std::string name = "memory");

/// A source over the caller's memory, which must outlive it.
SourcePtr borrowed_source(std::string_view bytes);

/// A source for a range of `whole`, which `label` names in messages. Throws if it is out of bounds.
SourcePtr range_of(SourcePtr whole, int64_t offset, int64_t size, std::string label);

/// Throws unless `source` holds the range. `what` names it for the message.
void require_range(const Source& source, int64_t offset, int64_t size, std::string_view what);

}  // namespace reshard
