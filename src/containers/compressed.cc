#include "containers/compressed.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <climits>

#include "base/error.h"

namespace reshard {
namespace {

constexpr int64_t kBufferBytes = int64_t{128} << 10;

class Inflater final : public Decompressor {
 public:
  explicit Inflater(SourcePtr compressed) : Decompressor(std::move(compressed)) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~Inflater() override { inflateEnd(&stream_); }

 private:
  bool decode(std::string_view& input, Bytes& output) override {
    const auto room = static_cast<uInt>(std::min<size_t>(output.size(), UINT_MAX));
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = static_cast<uInt>(input.size());
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = room;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) {
      fail(stream_.msg != nullptr ? stream_.msg : "invalid data");
    }
    input.remove_prefix(input.size() - stream_.avail_in);
    output = output.subspan(room - stream_.avail_out);
    return status == Z_STREAM_END;
  }
  void restart() override { inflateReset(&stream_); }

  z_stream stream_{};
};

class ZstdDecoder final : public Decompressor {
 public:
  explicit ZstdDecoder(SourcePtr compressed) : Decompressor(std::move(compressed)) {
    if (!context_) throw std::bad_alloc();
  }

 private:
  bool decode(std::string_view& input, Bytes& output) override {
    ZSTD_inBuffer in{input.data(), input.size(), 0};
    ZSTD_outBuffer out{output.data(), output.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &out, &in);
    if (ZSTD_isError(status) != 0) fail(ZSTD_getErrorName(status));
    input.remove_prefix(in.pos);
    output = output.subspan(out.pos);
    return status == 0;
  }
  void restart() override { ZSTD_DCtx_reset(context_.get(), ZSTD_reset_session_only); }

  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

}  // namespace

std::unique_ptr<Decompressor> Decompressor::open(Codec codec, SourcePtr compressed) {
  if (codec == Codec::kDeflate) return std::make_unique<Inflater>(std::move(compressed));
  return std::make_unique<ZstdDecoder>(std::move(compressed));
}

Decompressor::Decompressor(SourcePtr compressed)
    : compressed_(std::move(compressed)), reader_(compressed_->open()) {}

void Decompressor::read(int64_t offset, Bytes into) {
  if (offset < position_) {
    restart();
    input_ = {};
    input_offset_ = position_ = 0;
    has_ended_ = false;
  }
  std::string skipped;
  while (position_ < offset && !has_ended_) {
    skipped.resize(std::min(kBufferBytes, offset - position_));
    read_more(skipped);
  }
  if (read_more(into) < into.size()) fail("it holds fewer bytes than it should");
}

size_t Decompressor::read_more(Bytes into) {
  Bytes room = into;
  while (!room.empty() && !has_ended_) {
    if (input_.empty()) refill();
    const size_t before = input_.size() + room.size();
    has_ended_ = decode(input_, room);
    if (!has_ended_ && input_.size() + room.size() == before) fail("it is truncated");
  }
  const size_t filled = into.size() - room.size();
  position_ += static_cast<int64_t>(filled);
  return filled;
}

void Decompressor::refill() {
  buffer_.resize(std::min(kBufferBytes, compressed_->size_bytes() - input_offset_));
  reader_->read(input_offset_, buffer_);
  input_offset_ += std::ssize(buffer_);
  input_ = buffer_;
}

void Decompressor::fail(std::string_view reason) const {
  throw damaged("{}: the compressed stream is corrupt: {}", compressed_->name(), reason);
}

}  // namespace reshard
