#include <gtest/gtest.h>

#include "containers/dcp/metadata.h"
#include "containers/pickle/pickle.h"

namespace reshard {
namespace {

DcpMetadata metadata_of_rows(uint32_t ranks) {
  DcpMetadata metadata;
  for (const char* key : {"first", "second"}) {
    DcpMetadata::Entry entry{key, {{key}}, DType::kFloat32, {ranks, 3}};
    for (uint32_t rank = 0; rank < ranks; ++rank)
      entry.chunks.add({{rank, 0}, {1, 3}},
                       {.file = rank, .offset = int64_t{rank} << 31, .size_bytes = 999});
    metadata.entries.push_back(std::move(entry));
  }
  for (uint32_t rank = 0; rank < ranks; ++rank) metadata.files.push_back({std::to_string(rank)});
  return metadata;
}

// The second entry's items name their files by referring back to records of the first.
TEST(DcpMetadataPickle, RecordsReadAlikeThroughAnyWindow) {
  static constexpr auto kFields = std::to_array<std::string_view>({"relative_path", "offset"});
  static constexpr RecordClass kInfo{"_StorageInfo", kFields};
  constexpr RecordField kFile(kInfo, "relative_path");
  constexpr RecordField kOffset(kInfo, "offset");
  constexpr int64_t kRanks = 300;
  const SourcePtr file = memory_source(pickle_dcp_metadata(metadata_of_rows(kRanks)));
  for (const int64_t window_bytes : {1, 9000, 20001, 1 << 20}) {
    Arena arena;
    const std::span<const Pair> items =
        unpickle_records(*file, window_bytes, arena, {&kInfo, 1}).at("storage_data").pairs();
    ASSERT_EQ(std::ssize(items), 2 * kRanks);
    for (int64_t i = 0; i < 2 * kRanks; ++i) {
      ASSERT_EQ(kFile.at(items[i].value).text(), std::to_string(i % kRanks)) << window_bytes;
      ASSERT_EQ(kOffset.at(items[i].value).integer(), (i % kRanks) << 31) << window_bytes;
    }
  }
}

}  // namespace
}  // namespace reshard
