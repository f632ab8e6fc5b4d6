#include "engine/write/executor.h"

#include <bit>

#include "containers/binary.h"
#include "engine/read/tiling.h"
#include "engine/write/output_file.h"
#include "kernels/crc.h"
#include "storage/input_file.h"
#include "support/failures.h"
#include "support/fake_source.h"
#include "support/files.h"
#include "support/model.h"

namespace reshard {
namespace {

using enum DType;

/// A layout, together with the bytes that writing it should give.
struct ModelFile {
  Layout layout;
  std::string bytes;

  void add_header(const std::string& header) {
    layout.append(header);
    bytes += header;
  }
  void add_with_crc(const Model& model) {
    const size_t entry = layout.append(model.tensor, "weight");
    layout.add_crc_field(entry, layout.size_bytes());
    layout.append(std::string(sizeof(uint32_t), '\0'));
    bytes += model.bytes;
    append_field<uint32_t>(bytes, crc_of(model.bytes));
  }
};

/// Headers of any length leave the tensors unaligned.
ModelFile random_file(Random& random) {
  ModelFile file;
  for (int64_t i = random.between(0, 4); i > 0; --i) {
    file.add_header(random.bytes(random.between(0, 9)));
    if (random.one_in(6)) file.add_with_crc({Tensor::zeros(kFloat32, {3, 0}), ""});
    const Model model = random_model(random, 4);
    if (random.one_in(2)) {
      file.add_with_crc(model);
    } else {
      file.layout.append(model.tensor, "weight");
      file.bytes += model.bytes;
    }
  }
  return file;
}

bool is_tiled(const Tensor& tensor) {
  bool result = false;
  tensor.visit_range(0, tensor.numel(), 0, [&](const Run& run) { result |= needs_tiles(run); });
  return result;
}

Tensor corrupt_record(int64_t size) {
  std::string bytes(size, 'x');
  const uint32_t crc = crc_of(bytes);
  bytes.back() = 'y';
  return Tensor::bytes_of(fake_source(bytes, {.crc = crc}));
}

Tensor replicated(const std::string& kept, const std::string& copy, bool must_match = true) {
  const Tensor tensor = Tensor::bytes_of(memory_source(kept));
  return tensor.with_replicas(
      {{tensor, Tensor::bytes_of(memory_source(copy)), "rank0", "rank1", must_match}});
}

/// A file that is laid out on demand, with so many entries that it is a wave by itself.
Output crowded_output(std::string name, const std::function<Tensor()>& make_tensor) {
  return {std::move(name), make_tensor().size_bytes(), [make_tensor] {
            Layout layout;
            layout.append(make_tensor(), "weight");
            const Tensor empty = Tensor::zeros(kUInt8, {0});
            for (int i = 0; i < 20000; ++i) layout.append(empty, "");
            return layout;
          }};
}

TEST(Executor, DirectWindowsMayCutElementsAndCrcFields) {
  Random random(0);
  const std::string noise = random.bytes(4096);
  for (const int64_t before_window_end : {0, 1, 3, 4, 5}) {
    ModelFile file;
    for (int i = 0; i < 3; ++i) {
      // Each CRC field starts this close to the end of a window.
      const int64_t room =
          kHugePageBytes - before_window_end - (i == 0 ? 0 : 4 - before_window_end);
      file.add_header(random.bytes(8 + (room % 8)));
      std::string bytes;
      while (std::ssize(bytes) < room) bytes += noise;
      bytes.resize(room - 8 - (room % 8));
      file.add_with_crc({Tensor::literal(kInt64, {std::ssize(bytes) / 8}, bytes), bytes});
    }
    const ScratchFolder folder({.threads = 3});
    folder.execute({{Output::of("file", file.layout)}}, {.sync = true});
    ASSERT_TRUE(files_in(folder.path()) == (Files{{"file", file.bytes}})) << before_window_end;
  }
}

TEST(Executor, OutputDependsOnNeitherThreadsNorWindowsNorTheStore) {
  for (int seed = 0; seed < 150; ++seed) {
    Random random(seed);
    Plan plan;
    Files expected;
    for (int64_t i = random.between(1, 6); i > 0; --i) {
      const ModelFile file = random_file(random);
      const std::string name = formatted("{}/{}", i % 2, i);
      plan.outputs.push_back(Output::of(name, file.layout));
      expected[name] = file.bytes;
    }
    const ScratchFolder folder({.threads = random.pick({1, 2, 3, 8})},
                               random.one_in(3) ? MemoryStore::kBucket : Store::Abilities());
    folder.execute(plan, {.read_back = random.one_in(15),
                          .window_bytes = random.pick({0, 1, 7, 16, 50, 333, 4096})});
    ASSERT_TRUE(files_in(folder.path()) == expected) << "seed " << seed;
  }
}

TEST(Executor, LargeTransposesGoThroughTiles) {
  Random random(1);
  const std::string bytes = random.bytes(int64_t{16} * 17000);
  const std::vector<std::pair<Dims, Dims>> views{
      {{131, 127}, {1, 131}}, {{3, 5600}, {1, 3}}, {{29, 19, 30}, {1, 29 * 30, 29}}};
  for (const auto& [shape, strides] : views) {
    const Tensor tensor = Tensor::stored(fake_source(bytes), kComplex128, shape, 0, strides);
    ASSERT_TRUE(is_tiled(tensor));
    ModelFile file;
    file.add_header("odd");
    file.add_with_crc({tensor, strided_elements(bytes, 16, shape, 0, strides)});
    for (const int64_t window_bytes : {0, 5000}) {
      EXPECT_TRUE(written(file.layout, {.threads = 3,
                                        .window_bytes = window_bytes,
                                        .abilities = MemoryStore::kBucket}) == file.bytes);
      EXPECT_TRUE(written(file.layout, {.threads = 3, .window_bytes = window_bytes}) == file.bytes)
          << to_string(shape) << " " << window_bytes;
    }
  }
}

TEST(Executor, LongRowsOfColumnShardsAreReadOnce) {
  constexpr int64_t kRow = 40000;
  Random random(2);
  const std::vector<std::string> shards{random.bytes(9 * kRow), random.bytes(9 * kRow)};
  const auto left = fake_source(shards[0]);
  const std::vector<Tensor> parts{Tensor::dense(left, kUInt8, {9, kRow}),
                                  Tensor::literal(kUInt8, {9, kRow}, shards[1])};
  std::string expected;
  for (int64_t i = 0; i < 18; ++i) expected += shards[i % 2].substr(i / 2 * kRow, kRow);
  EXPECT_TRUE(written(Tensor::concatenate(parts, 1)) == expected);
  EXPECT_EQ(left->read_bytes(), left->size_bytes());
}

TEST(Executor, AWindowTakesOneReadOfEachColumnShardThoughItCutsRows) {
  constexpr int64_t kRows = 3000;
  constexpr int64_t kRow = 301;
  Random random(2);
  const std::vector<std::string> shards{random.bytes(kRows * kRow), random.bytes(kRows * kRow)};
  const auto left = fake_source(shards[0], {.crc = crc_of(shards[0])});
  const std::vector<Tensor> parts{Tensor::dense(left, kUInt8, {kRows, kRow}),
                                  Tensor::literal(kUInt8, {kRows, kRow}, shards[1])};
  std::string expected;
  for (int64_t i = 0; i < 2 * kRows; ++i) expected += shards[i % 2].substr(i / 2 * kRow, kRow);
  EXPECT_TRUE(written(Tensor::concatenate(parts, 1)) == expected);
  EXPECT_EQ(left->reads(), divide_up(std::ssize(expected), kWindowBytes));
}

TEST(Executor, ADurableJobComparesAndReadsAColdFileDirectlyToItsEnd) {
  const ScratchFolder folder({.threads = 1});
  const std::string bytes = Random(0).bytes(4 * kWindowBytes);
  std::map<std::string, int> direct_reads;
  folder.store().before_call = [&](std::string_view call, const std::string& path) {
    if (call == "read_direct") ++direct_reads[Path(path).filename()];
  };
  put_file(folder / "in", bytes);
  put_file(folder / "out", bytes);
  folder.context().set_reads_direct(true);
  Layout layout;
  layout.append(Tensor::bytes_of(open_file(folder / "in")), "weight");
  folder.execute({{Output::of("out", layout)}}, {.sync = true});
  EXPECT_EQ(direct_reads, (std::map<std::string, int>{{"in", 4}, {"out", 4}}));
}

TEST(Executor, AStreamIsPassedOnceWhateverTheOrderOfItsViews) {
  const std::string bytes = Random(3).bytes(1200);
  const auto stream = fake_source(bytes, {.crc = crc_of(bytes), .is_sequential = true});
  Layout layout;
  layout.append(Tensor::dense(stream, kUInt8, {600}, 600), "back");
  layout.append(Tensor::stored(stream, kUInt8, {20, 30}, 0, {1, 20}), "front");
  EXPECT_EQ(written(layout, {.threads = 4, .window_bytes = 64}),
            bytes.substr(600) + strided_elements(bytes, 1, {20, 30}, 0, {1, 20}));
  EXPECT_EQ(stream->passes(), 1);
}

TEST(Executor, DamageIsFoundEvenBesideTheBytesThatAreNeeded) {
  const Tensor front = corrupt_record(1000).narrow(0, 0, 600);
  EXPECT_TRUE(fails(ErrorKind::kDamaged, "CRC mismatch", [&] { written(front); }));
  EXPECT_NO_THROW(written(front, {.checksums = false}));
}

TEST(Executor, ASmallPartOfALargeRecordIsReportedAsUnchecked) {
  ExecutionReport report;
  written(corrupt_record(2 << 20).narrow(0, 0, 600), {}, &report);
  EXPECT_EQ(report.checked_bytes, 0);
  EXPECT_EQ(report.unchecked_bytes, 600);
}

TEST(Executor, ACheckedCastThatOverflowsIsRefusedByName) {
  std::string large;
  append_field<uint32_t>(large, std::bit_cast<uint32_t>(1e10F));
  const Tensor tensor = Tensor::stored(memory_source(large), kFloat32, {3000}, 0, {0});
  EXPECT_NO_THROW(written(tensor.cast(kFloat16)));
  EXPECT_NO_THROW(written(tensor.checked_cast(kBFloat16, "large.weight")));
  try {
    written(tensor.checked_cast(kFloat16, "large.weight"), {.window_bytes = 2500});
    FAIL() << "the cast was not refused";
  } catch (const Error& error) {
    EXPECT_NE(error.message().find("'large.weight'"), std::string::npos) << error.what();
  }
}

TEST(Executor, ReplicasThatDifferAreRefusedUnlessTheyMay) {
  EXPECT_EQ(written(replicated("abc", "abc")), "abc");
  EXPECT_TRUE(fails(ErrorKind::kAmbiguous, "between rank0 and rank1 in 1 element, by up to 2",
                    [] { written(replicated("abc", "abe").reshape({3, 1})); }));
  ExecutionReport report;
  EXPECT_EQ(written(replicated("abc", "abe"), {.first_replica = true}, &report), "abc");
  EXPECT_EQ(report.notes.size(), 1);
  EXPECT_EQ(written(replicated("abc", "abe", /*must_match=*/false), {}, &report), "abc");
  EXPECT_EQ(report.notes.size(), 1);
}

TEST(Executor, SourcesOpenedForOneWaveAreStillChecked) {
  const Plan plan{{crowded_output("a", [] { return corrupt_record(10).narrow(0, 0, 6); }),
                   Output::of_text("b", "text")}};
  const ScratchFolder folder;
  EXPECT_TRUE(fails(ErrorKind::kDamaged, "CRC", [&] { folder.execute(plan, {}); }));
}

TEST(Executor, ReplicasMadeForEachWaveAreAllCompared) {
  Plan plan;
  for (const char* name : {"a", "b", "c"}) {
    plan.outputs.push_back(
        crowded_output(name, [] { return replicated("abc", "abe", /*must_match=*/false); }));
  }
  const ScratchFolder folder;
  EXPECT_EQ(folder.execute(plan, {}).notes.size(), 3);
}

TEST(Executor, ProgressEndsAtTheTotal) {
  std::pair<int64_t, int64_t> last;
  const auto note = [&](int64_t done, int64_t total) { last = {done, total}; };
  Layout layout;
  layout.append(Tensor::zeros(kFloat32, {100}), "weight");
  ScratchFolder({.on_progress = note})
      .execute({{Output::of("file", layout)}}, {.window_bytes = 30});
  EXPECT_EQ(last, (std::pair<int64_t, int64_t>(400, 400)));
}

TEST(Executor, AFileThatIsThereIsMendedAndCountsAsKeptOnlyIfItWasRight) {
  ModelFile model;
  model.add_header("head");
  model.add_with_crc({Tensor::literal(kUInt8, {4}, "data"), "data"});
  const ScratchFolder folder;
  const auto resume = [&](const std::string& found) {
    put_file(folder / "a", found);
    const Plan plan{{Output::of("a", model.layout)}};
    const int64_t kept = std::ssize(folder.execute(plan, {.window_bytes = 3}).kept_files);
    EXPECT_EQ(contents_of(folder / "a"), model.bytes);
    return kept;
  };
  EXPECT_EQ(resume(model.bytes), 1);
  EXPECT_EQ(resume(std::string(model.bytes.size(), '\0')), 0);
  for (size_t at = 0; at < model.bytes.size(); ++at) {
    std::string changed = model.bytes;
    changed[at] ^= 1;
    resume(changed);
  }
}

TEST(Executor, AnInputThatShrinksIsAnError) {
  const ScratchFolder folder;
  put_file(folder / "input", std::string(100, 'x'));
  const Tensor tensor = Tensor::bytes_of(open_file(folder / "input"));
  put_file(folder / "input", std::string(50, 'x'));
  EXPECT_TRUE(fails(ErrorKind::kDamaged, "it shrank", [&] { written(tensor); }));
  folder.context().open_files().close_all();
  EXPECT_TRUE(fails(ErrorKind::kDamaged, "while being read", [&] { written(tensor); }));
}

TEST(OutputFile, ReadingBackFindsAChangeInAnyByte) {
  ModelFile model;
  model.add_header("head");
  model.add_with_crc({Tensor::literal(kUInt8, {4}, "data"), "data"});
  const ScratchFolder folder;
  OutputFile file(folder / "file", model.layout, {.sums_everything = true});
  Worker worker(nullptr, kWindowBytes, /*most_open_files=*/1);
  file.create();
  file.write_window(0, file.size_bytes(), worker);
  file.finish();
  const auto read_back = [&] { file.read_back(worker, [] {}); };
  EXPECT_NO_THROW(read_back());

  for (size_t at = 0; at < model.bytes.size(); ++at) {
    std::string changed = model.bytes;
    changed[at] ^= 1;
    worker.file(folder / "file", Store::Mode::kWrite).write(0, changed);
    EXPECT_TRUE(fails(ErrorKind::kSystem, "did not read back", read_back)) << at;
  }
}

}  // namespace
}  // namespace reshard
