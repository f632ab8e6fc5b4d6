// Compressed streams, read through a small buffer however large they are.
#pragma once

#include <algorithm>

#include "core/source.h"

namespace reshard {

enum class Codec : uint8_t { kDeflate, kZstd };

/// The most that a stream may expand to in memory. Real pickles compress to about a tenth.
constexpr int64_t most_expanded_bytes(int64_t compressed_bytes) {
  return (int64_t{8} << 20) + (std::min(compressed_bytes, int64_t{1} << 40) * 64);
}

class Decompressor : public Source::Reader {
 public:
  static std::unique_ptr<Decompressor> open(Codec codec, SourcePtr compressed);

  /// Reads decompressed bytes. An offset before the last read starts the stream again.
  void read(int64_t offset, Bytes into) final;
  /// Continues from the last read. Fills less than `into` only at the end of the stream.
  size_t read_more(Bytes into);

 protected:
  explicit Decompressor(SourcePtr compressed);

  /// Decodes from the front of `input` into the front of `output`. Returns true at the end.
  virtual bool decode(std::string_view& input, Bytes& output) = 0;
  virtual void restart() = 0;

  [[noreturn]] void fail(std::string_view reason) const;

 private:
  void refill();

  SourcePtr compressed_;
  std::unique_ptr<Source::Reader> reader_;
  std::string buffer_;
  std::string_view input_;
  int64_t input_offset_ = 0;
  int64_t position_ = 0;
  bool has_ended_ = false;
};

}  // namespace reshard
