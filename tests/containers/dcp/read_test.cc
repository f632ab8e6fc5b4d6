#include "containers/dcp/read.h"

#include <zstd.h>

#include "containers/binary.h"
#include "containers/dcp/items.h"
#include "containers/json.h"
#include "containers/torch/rebuild.h"
#include "engine/read/gather.h"
#include "support/archives.h"
#include "support/failures.h"
#include "support/files.h"

namespace reshard {
namespace {

using namespace std::literals;

/// A tensor that is all of a torch.ByteStorage(8).
const std::string kTensor(
    "\200\2ctorch._utils\n_rebuild_tensor_v2\n((U\7storagectorch\nByteStorage\nU\1"
    "0U\3cpuK\10tQK\0K\10\205K\1\205\211}tR."sv);
/// These bytes look like the end of a record.
const std::string kElements = "ab"s + "PK\7\10" + "cd";

std::string zstd_item() {
  const std::string item =
      zip_of({{"x/data.pkl", kTensor}, {"x/byteorder", "little"}, {"x/data/0", kElements}},
             ZipStyle::kStreamed);
  std::string frame(ZSTD_compressBound(item.size()), '\0');
  frame.resize(ZSTD_compress(frame.data(), frame.size(), item.data(), item.size(), 1));
  return frame;
}

std::string elements_of(const std::string& frame) {
  const Document document = load_zstd_tensor(memory_source(frame));
  return read_bytes(TensorRebuilder("item").rebuild(document.root, "w"));
}

/// A file of one rank with the two elements of "w" from `origin` on.
void put_shard(const ScratchFolder& folder, int rank, int origin, const std::string& elements) {
  Arena arena;
  const Value places = arena.string(formatted(R"({{"w":{{"saved_offsets":[{}]}}}})", origin));
  const std::string header = formatted(R"({{"__metadata__":{{"DCP_SHARDING_INFO":{}}},"w":{}}})",
                                       to_json(places, JsonStyle::kCompact),
                                       R"({"dtype":"U8","shape":[2],"data_offsets":[0,2]})");
  std::string length;
  append_field<int64_t>(length, header.size());
  put_file(folder / formatted("shard-{:05}-model-00001-of-00001.safetensors", rank),
           length + header + elements);
}

TEST(ZstdItem, DamageIsRefusedOrHarmless) {
  const std::string frame = zstd_item();
  EXPECT_EQ(elements_of(frame), kElements);
  expect_truncations_refused(frame, elements_of);
  try_changed_bytes(frame, Changes::kBitsAndExtremes,
                    [](const std::string& changed) { EXPECT_EQ(elements_of(changed), kElements); });
}

TEST(SafetensorsShards, ChunksJoinByOffsetAndNotByRank) {
  const ScratchFolder folder;
  put_shard(folder, 1, 2, "cd");
  put_shard(folder, 2, 0, "ab");
  put_shard(folder, 3, 2, "cd");
  EXPECT_EQ(written(*read_dcp(folder.path()).leaves.at(0).tensor()), "abcd");
}

TEST(SafetensorsShards, AMissingRankOrChunkIsAnError) {
  const ScratchFolder folder;
  put_shard(folder, 1, 0, "ab");
  put_shard(folder, 3, 6, "gh");
  EXPECT_TRUE(fails(ErrorKind::kNotFound, "shard-00002", [&] { read_dcp(folder.path()); }));
  put_shard(folder, 2, 2, "cd");
  EXPECT_TRUE(fails(ErrorKind::kDamaged, "gap", [&] { read_dcp(folder.path()); }));
}

TEST(SafetensorsShards, AFileThatItsNumbersLeaveOutIsAnError) {
  for (const char* name :
       {"shard-00001-model-00001-of-00000", "shard-00001-model-00002-of-00001"}) {
    const ScratchFolder folder;
    put_file(folder / (name + ".safetensors"s), "");
    EXPECT_TRUE(fails(ErrorKind::kDamaged, "numbers", [&] { read_dcp(folder.path()); })) << name;
  }
}

}  // namespace
}  // namespace reshard
