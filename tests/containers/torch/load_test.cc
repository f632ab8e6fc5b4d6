#include "containers/torch/load.h"

#include "containers/binary.h"
#include "containers/json.h"
#include "containers/pickle/pickle.h"
#include "containers/stored_files.h"
#include "containers/torch/rebuild.h"
#include "containers/torch/save.h"
#include "containers/torch/tree.h"
#include "engine/read/gather.h"
#include "support/archives.h"
#include "support/failures.h"
#include "support/files.h"

namespace reshard {
namespace {

using namespace std::literals;
using enum DType;

/// {"w": torch.ShortStorage(4) viewed as [2, 2] with the strides (1, 2)}
const std::string kTree(
    "\200\2}U\1wctorch._utils\n_rebuild_tensor_v2\n((U\7storagectorch\nShortStorage\nU\1"
    "0U\3cpuK\4tQK\0K\2K\2\206K\1K\2\206\211}tRs."sv);
const std::string kStorage = "aabbccdd";
const std::string kListing = "w int16[2, 2] aaccbbdd;";

std::string zip_file(ZipStyle style, const std::string& byte_order = "little") {
  return zip_of({{"x/data.pkl", kTree}, {"x/byteorder", byte_order}, {"x/data/0", kStorage}},
                style);
}

std::string legacy_file(const std::string& tree = kTree) {
  std::string bytes = "\x80\x02\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19.";
  bytes += "M\351\3.}U\15little_endian\210s." + tree + "]U\1" + "0a.";
  append_field<int64_t>(bytes, 4);
  return bytes + kStorage;
}

/// The name, type and bytes of each tensor in a file.
std::string listing_of(const std::string& bytes) {
  const Document document = load_torch(memory_source(bytes, "model.pt"));
  TensorRebuilder rebuilder("model.pt");
  std::string listing;
  for (const auto& [path, value] : flatten_tree(document.root)) {
    if (!is_tensor_call(value)) continue;
    const Tensor tensor = rebuilder.rebuild(value, dotted(path));
    listing += formatted("{} {} {};", dotted(path), tensor.describe(), read_bytes(tensor));
  }
  return listing;
}

StateDict reloaded(const ScratchFolder& folder, const Layout& layout) {
  put_file(folder / "model.pt", written(layout));
  return read_state_file(folder / "model.pt").leaves;
}

TEST(TorchLoad, ReadsAStridedViewFromEveryContainer) {
  EXPECT_EQ(listing_of(zip_file(ZipStyle::kStreamed)), kListing);
  EXPECT_EQ(listing_of(zip_file(ZipStyle::kStreamedWithoutSums)), kListing);
  EXPECT_EQ(listing_of(zip_file(ZipStyle::kDeflated)), kListing);
  EXPECT_EQ(listing_of(legacy_file()), kListing);
}

TEST(TorchLoad, ALegacyPickleMayBeLongerThanTheFirstRead) {
  std::string unused = "T";
  append_field<uint32_t>(unused, 300000);
  EXPECT_EQ(listing_of(legacy_file(unused + std::string(300000, 'x') + "0" + kTree)), kListing);
}

TEST(TorchLoad, RefusesBigEndianData) {
  EXPECT_TRUE(fails(ErrorKind::kUnsupported, "model.pt: it was saved on a big-endian",
                    [] { listing_of(zip_file(ZipStyle::kStreamed, "big")); }));
}

TEST(TorchLoad, DamageToAZipIsRefusedOrHarmless) {
  const std::string bytes = zip_file(ZipStyle::kStreamed);
  expect_truncations_refused(bytes, listing_of);
  try_changed_bytes(bytes, Changes::kBitsAndExtremes,
                    [](const std::string& changed) { EXPECT_EQ(listing_of(changed), kListing); });
}

// This container has no sums, so the damage reaches the code that interprets the pickle.
TEST(TorchLoad, DamageToALegacyFileNeverCrashes) {
  expect_truncations_refused(legacy_file(), listing_of);
  try_changed_bytes(legacy_file(), Changes::kBitsAndExtremes, listing_of);
}

TEST(TorchTree, ACycleEndsAndSharingIsBounded) {
  TorchSaver saver;
  Arena& arena = saver.arena();
  const Value root = arena.dict({{"w", saver.value_of(Tensor::zeros(kInt8, {1}))}});
  arena.insert(root, "self", root);
  EXPECT_EQ(flatten_tree(root).size(), 2);

  Value doubled = root;
  for (int level = 0; level < 40; ++level) doubled = arena.list({doubled, doubled});
  EXPECT_TRUE(is_malformed("repeat each other", [&] { flatten_tree(doubled); }));
}

TEST(TorchSave, EveryDtypeReadsBack) {
  std::vector<NamedTensor> tensors;
  std::string expected;
  for (int code = 0; code <= static_cast<int>(kBits1x8); ++code) {
    const auto dtype = static_cast<DType>(code);
    for (const Dims& shape : {Dims{}, Dims{0, 2}, Dims{2, 3}}) {
      const std::string bytes(numel_of(shape) * width_of(dtype), static_cast<char>('A' + code));
      const auto& [name, tensor] = tensors.emplace_back(
          NamedTensor{std::to_string(tensors.size()), Tensor::literal(dtype, shape, bytes)});
      expected += formatted("{} {} {};", name, tensor.describe(), bytes);
    }
  }
  EXPECT_EQ(listing_of(written(lay_out_torch_save(tensors))), expected);
}

TEST(TorchSave, OnlyCopiesOfOneTensorAreTied) {
  const Tensor tied = Tensor::literal(kInt8, {2}, "ab");
  const std::vector<NamedTensor> tensors{
      {"embed", tied}, {"equal", Tensor::literal(kInt8, {2}, "ab")}, {"head", tied}};
  const ScratchFolder folder;
  const StateDict leaves = reloaded(folder, lay_out_torch_save(tensors));
  ASSERT_EQ(leaves.size(), 3);
  EXPECT_EQ(leaves[0].tensor()->identity(), leaves[2].tensor()->identity());
  EXPECT_NE(leaves[0].tensor()->identity(), leaves[1].tensor()->identity());
}

TEST(TorchSave, AFlattenedTreeIsWrittenBackAsItWas) {
  TorchSaver saver;
  Arena& arena = saver.arena();
  const Value tensor = saver.value_of(Tensor::literal(kInt8, {2}, "ab"));
  const Value state = arena.dict();
  arena.insert(state, arena.integer(0), arena.list({tensor, Value(), arena.real(0.5)}));
  arena.insert(state, arena.integer(-1), tensor);
  const Document groups = parse_json(R"([{"lr": 0.1, "params": [0]}])");
  const Layout first = saver.lay_out(arena.dict({{"state", state}, {"groups", groups.root}}));

  const ScratchFolder folder;
  TorchSaver again;
  const Document copy =
      load_torch(memory_source(written(again.lay_out(again.tree_of(reloaded(folder, first))))));
  const std::span<const Pair> pairs = copy.root.at("state").pairs();
  ASSERT_EQ(pairs.size(), 2);
  EXPECT_EQ(pairs[0].key.integer(), 0);
  EXPECT_EQ(pairs[0].value.at(2).real(), 0.5);
  EXPECT_EQ(pairs[1].key.integer(), -1);
  EXPECT_EQ(read_bytes(TensorRebuilder("copy").rebuild(pairs[1].value, "")), "ab");
  EXPECT_EQ(pickle(copy.root.at("groups")), pickle(groups.root));
}

}  // namespace
}  // namespace reshard
