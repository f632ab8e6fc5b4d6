#pragma once

#include <atomic>
#include <optional>
#include <stdexcept>

#include "core/source.h"

namespace reshard {

/// Memory that can pose as a zip record or a compressed stream, and counts how it is read.
class FakeSource final : public Source {
 public:
  struct Traits {
    std::optional<uint32_t> crc;
    bool is_sequential = false;
  };

  FakeSource(std::string bytes, Traits traits) : bytes_(std::move(bytes)), traits_(traits) {}

  std::unique_ptr<Reader> open() const override { return std::make_unique<FakeReader>(*this); }
  std::string name() const override { return "fake.pt"; }
  int64_t size_bytes() const override { return std::ssize(bytes_); }
  FilePosition file_position() const override { return {this, 0}; }
  bool has_crc() const override { return traits_.crc.has_value(); }
  bool is_sequential() const override { return traits_.is_sequential; }

  int64_t reads() const { return reads_; }
  int64_t read_bytes() const { return read_bytes_; }
  /// How often a stream would have been decompressed from its start.
  int64_t passes() const { return passes_; }

 private:
  class FakeReader final : public Reader {
   public:
    explicit FakeReader(const FakeSource& source) : source_(source) {}

    void read(int64_t offset, Bytes into) override {
      if (source_.bytes_.copy(into.data(), into.size(), offset) != into.size()) {
        throw std::logic_error("a read past the end of a source");
      }
      if (offset < position_) ++source_.passes_;
      position_ = offset + std::ssize(into);
      ++source_.reads_;
      source_.read_bytes_ += std::ssize(into);
    }
    uint32_t stored_crc() override { return source_.traits_.crc.value_or(0); }

   private:
    const FakeSource& source_;
    int64_t position_ = INT64_MAX;
  };

  std::string bytes_;
  Traits traits_;
  mutable std::atomic<int64_t> reads_ = 0;
  mutable std::atomic<int64_t> read_bytes_ = 0;
  mutable std::atomic<int64_t> passes_ = 0;
};

inline std::shared_ptr<FakeSource> fake_source(std::string bytes, FakeSource::Traits traits = {}) {
  return std::make_shared<FakeSource>(std::move(bytes), traits);
}

}  // namespace reshard
