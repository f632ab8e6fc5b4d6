#include "core/source.h"

#include "base/error.h"

namespace reshard {
namespace {

class MemorySource final : public Source {
 public:
  MemorySource(std::string bytes, std::string name)
      : owned_(std::move(bytes)), bytes_(owned_), name_(std::move(name)) {}
  explicit MemorySource(std::string_view borrowed) : bytes_(borrowed), name_("memory") {}

  std::unique_ptr<Reader> open() const override {
    return make_reader([bytes = bytes_](int64_t offset, Bytes into) {
      bytes.copy(into.data(), into.size(), offset);
    });
  }
  std::string name() const override { return name_; }
  int64_t size_bytes() const override { return std::ssize(bytes_); }

 private:
  std::string owned_;
  std::string_view bytes_;
  std::string name_;
};

class RangeSource final : public Source {
 public:
  RangeSource(SourcePtr whole, int64_t offset, int64_t size, std::string label)
      : whole_(std::move(whole)), offset_(offset), size_(size), label_(std::move(label)) {}

  std::unique_ptr<Reader> open() const override {
    return make_reader([whole = whole_->open(), start = offset_](int64_t offset, Bytes into) {
      whole->read(start + offset, into);
    });
  }
  std::string name() const override { return formatted("{}: {}", whole_->name(), label_); }
  int64_t size_bytes() const override { return size_; }
  FilePosition file_position() const override {
    return {whole_->file_position().file, whole_->file_position().offset + offset_};
  }
  bool is_sequential() const override { return whole_->is_sequential(); }

 private:
  SourcePtr whole_;
  int64_t offset_;
  int64_t size_;
  std::string label_;
};

}  // namespace

bool Extent::is_remote() const { return file != nullptr && file->is_remote(); }

std::string Source::read(int64_t offset, int64_t size) const {
  require_range(*this, offset, size, "a header");
  std::string bytes(size, '\0');
  open()->read(offset, bytes);
  return bytes;
}

SourcePtr memory_source(std::string bytes, std::string name) {
  return std::make_shared<MemorySource>(std::move(bytes), std::move(name));
}

SourcePtr borrowed_source(std::string_view bytes) { return std::make_shared<MemorySource>(bytes); }

SourcePtr range_of(SourcePtr whole, int64_t offset, int64_t size, std::string label) {
  require_range(*whole, offset, size, label);
  return std::make_shared<RangeSource>(std::move(whole), offset, size, std::move(label));
}

void require_range(const Source& source, int64_t offset, int64_t size, std::string_view what) {
  const int64_t available = source.size_bytes();
  // Subtract rather than add: offset + size can wrap.
  if (offset >= 0 && size >= 0 && offset <= available && size <= available - offset) return;
  throw damaged("{}: truncated: {} needs {} bytes at offset {}, but there are only {} in all",
                source.name(), what, size, offset, available)
      .with_cause(Cause::kInterruptedSave);
}

}  // namespace reshard
