#include "containers/binary.h"
#include "containers/zip/format.h"
#include "containers/zip/reader.h"
#include "containers/zip/writer.h"
#include "engine/read/gather.h"
#include "kernels/crc.h"
#include "support/archives.h"
#include "support/failures.h"
#include "support/files.h"
#include "support/random.h"

namespace reshard {
namespace {

/// The file of a layout, made only where it is read, so that it can have any size.
class LayoutSource final : public Source {
 public:
  explicit LayoutSource(const Layout& layout) : bytes_(joined(layout)) {}

  std::unique_ptr<Reader> open() const override { return std::make_unique<LayoutReader>(bytes_); }
  std::string name() const override { return "layout"; }
  int64_t size_bytes() const override { return bytes_.numel(); }

 private:
  class LayoutReader final : public Reader {
   public:
    explicit LayoutReader(Tensor bytes) : bytes_(std::move(bytes)) {}
    void read(int64_t offset, Bytes into) override {
      Gatherer(nullptr).gather_range(bytes_, offset, offset + std::ssize(into), into.data());
    }

   private:
    Tensor bytes_;
  };

  static Tensor joined(const Layout& layout) {
    std::vector<Tensor> parts;
    for (const Entry& entry : layout.entries()) parts.push_back(entry.tensor);
    return Tensor::concatenate(parts, 0);
  }

  Tensor bytes_;
};

std::string streamed(const ZipReader& archive, const ZipRecord& record) {
  return read_bytes(Tensor::bytes_of(archive.open(record)));
}

Layout small_zip(const std::string& prefix = "") {
  Layout layout;
  layout.append(prefix);
  ZipWriter writer(layout);
  writer.add("text", "hello");
  writer.add("tensor", Tensor::literal(DType::kInt16, {2, 2}, "aabbccdd").permute({1, 0}), "");
  writer.add("empty", Tensor::zeros(DType::kInt16, {0}), "");
  writer.finish();
  return layout;
}

TEST(ZipWriter, RecordsAreAlignedAndHaveTheirSumInTwoPlaces) {
  const std::string bytes = written(small_zip(), {.window_bytes = 3});
  const ZipReader archive(memory_source(bytes));
  Files contents;
  for (const ZipRecord& record : archive.records()) {
    const std::string local = bytes.substr(record.header_offset);
    contents[record.name] = archive.read(record, 100);
    EXPECT_EQ(record.crc, crc_of(contents[record.name]));
    // A tensor's is in the descriptor behind it.
    const int64_t at =
        record.name == "text" ? 14 : local_header_bytes(local) + record.size_bytes + 4;
    EXPECT_EQ(field_at<uint32_t>(local, at), record.crc);
    EXPECT_EQ((record.header_offset + local_header_bytes(local)) % 64, 0);
  }
  EXPECT_EQ(contents, (Files{{"text", "hello"}, {"tensor", "aaccbbdd"}, {"empty", ""}}));
}

TEST(ZipWriter, AZipInsideAFileCountsFromItsOwnStart) {
  EXPECT_EQ(written(small_zip("before"), {.read_back = true}), "before" + written(small_zip()));
}

TEST(ZipWriter, SizesAndOffsetsAroundFourGibibytesReadBack) {
  constexpr int64_t kLimit = zip::kSeeZip64;
  // The next header, then the directory, then the size itself land on the escape value.
  std::vector<int64_t> sizes{kLimit - 1, kLimit, kLimit + 1, 3 * kLimit};
  for (int64_t less = 63; less < 260; less += less < 66 ? 1 : 16) sizes.push_back(kLimit - less);
  for (const int64_t size : sizes) {
    SCOPED_TRACE(size);
    Layout layout;
    ZipWriter writer(layout);
    writer.add("large", Tensor::zeros(DType::kUInt8, {size}), "");
    writer.add("after", "hello");
    writer.finish();

    const auto file = std::make_shared<LayoutSource>(layout);
    const ZipReader archive(file);
    ASSERT_EQ(archive.records().size(), 2);
    EXPECT_EQ(archive.open(archive.records()[0])->size_bytes(), size);
    EXPECT_EQ(streamed(archive, archive.records()[1]), "hello");
    const std::string local = file->read(0, 64);
    const size_t size_in_extra = zip::kLocalBytes + std::string("large").size() + 4;
    EXPECT_EQ(
        size < kLimit ? field_at<uint32_t>(local, 22) : field_at<int64_t>(local, size_in_extra),
        size);
  }
}

TEST(ZipWriter, MoreRecordsThanSixteenBitsCountReadBack) {
  constexpr size_t kRecords = 65537;
  Layout layout;
  ZipWriter writer(layout);
  for (size_t i = 0; i < kRecords; ++i) writer.add(std::to_string(i), "");
  writer.finish();
  EXPECT_EQ(ZipReader(std::make_shared<LayoutSource>(layout)).records().size(), kRecords);
}

TEST(ZipReader, ADeflatedRecordCanBeReadInAnyOrder) {
  Random random(1);
  const std::string bytes = random.bytes(200000) + std::string(200000, 'x');
  const ZipReader archive(memory_source(zip_of({{"a", bytes}}, ZipStyle::kDeflated)));
  const SourcePtr record = archive.open(archive.records()[0]);
  EXPECT_TRUE(record->is_sequential());
  const std::unique_ptr<Source::Reader> reader = record->open();
  for (int trial = 0; trial < 30; ++trial) {
    const Box range = random.box_in({std::ssize(bytes)});
    std::string part(range.numel(), '\0');
    reader->read(range.origin[0], part);
    ASSERT_TRUE(part == bytes.substr(range.origin[0], part.size())) << to_string(range);
  }
}

TEST(ZipReader, FindsTheDirectoryBehindTheLongestComment) {
  std::string bytes = zip_of({{"a", "hello"}}, ZipStyle::kStreamed);
  bytes.replace(bytes.size() - 2, 2, "\xFF\xFF" + std::string(UINT16_MAX, ' '));
  EXPECT_NE(ZipReader(memory_source(bytes)).find("a"), nullptr);
}

TEST(ZipReader, RefusesTwoRecordsOfOneName) {
  const std::string bytes = zip_of({{"a", "1"}, {"a", "2"}}, ZipStyle::kStreamed);
  EXPECT_TRUE(is_malformed("two records", [&] { const ZipReader archive(memory_source(bytes)); }));
}

TEST(ZipReader, DamageIsRefusedOrHarmless) {
  const std::string text = "hello, hello, hello";
  for (const ZipStyle style : {ZipStyle::kStreamed, ZipStyle::kDeflated}) {
    const std::string bytes = zip_of({{"a", text}}, style);
    const auto read = [&](const std::string& changed) {
      const ZipReader archive(memory_source(changed));
      for (const ZipRecord& record : archive.records()) {
        EXPECT_EQ(archive.read(record, 1000), text);
        EXPECT_EQ(streamed(archive, record), text);
      }
    };
    expect_truncations_refused(bytes, read);
    try_changed_bytes(bytes, Changes::kBitsAndExtremes, read);
  }
}

}  // namespace
}  // namespace reshard
