#include "engine/write/column_scatter.h"

#include "containers/binary.h"
#include "core/partition.h"
#include "engine/write/executor.h"
#include "kernels/crc.h"
#include "support/failures.h"
#include "support/fake_source.h"
#include "support/files.h"
#include "support/model.h"

namespace reshard {
namespace {

constexpr DType kType = DType::kBFloat16;
constexpr int64_t kWidth = 2;
const Cut kByColumns{.axis = 1};

std::string columns_of(const std::string& bytes, const Dims& shape, int64_t part, int64_t parts) {
  const int64_t columns = shape[1] / parts;
  return strided_elements(bytes, kWidth, {shape[0], columns}, part * columns, {shape[1], 1});
}

/// Each file has a header, its columns, and their CRC.
Plan plan_for(const Tensor& whole, int64_t parts) {
  Plan plan;
  for (int64_t part = 0; part < parts; ++part) {
    Layout layout;
    layout.append("odd");
    const size_t entry = layout.append(kByColumns.part_of(whole, part, parts), "weight");
    layout.add_crc_field(entry, layout.size_bytes());
    layout.append(std::string(sizeof(uint32_t), '\0'));
    plan.outputs.push_back(Output::of(std::to_string(part), std::move(layout)));
  }
  return plan;
}

Files files_for(const std::string& bytes, const Dims& shape, int64_t parts) {
  Files files;
  for (int64_t part = 0; part < parts; ++part) {
    const std::string columns = columns_of(bytes, shape, part, parts);
    append_field<uint32_t>(files[std::to_string(part)] = "odd" + columns, crc_of(columns));
  }
  return files;
}

TEST(ColumnScatter, CuttingByColumnsReadsEachByteOnce) {
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const int64_t from = random.between(1, 4);
    const int64_t to = random.between(2, 10);
    const Dims shape{random.between(2, 40), from * to * random.between(1, 3)};
    const std::string bytes = random.bytes(numel_of(shape) * kWidth);
    std::vector<std::shared_ptr<FakeSource>> sources;
    std::vector<Tensor> parts;
    for (int64_t part = 0; part < from; ++part) {
      const std::string columns = columns_of(bytes, shape, part, from);
      sources.push_back(fake_source(columns, {.crc = crc_of(columns)}));
      parts.push_back(Tensor::dense(sources.back(), kType, {shape[0], shape[1] / from}));
    }

    const ScratchFolder folder({.threads = random.pick({1, 2, 3})});
    const ExecutionReport report = folder.execute(plan_for(kByColumns.join(parts), to),
                                                  {.window_bytes = random.pick({0, 480, 1001})});
    ASSERT_TRUE(files_in(folder.path()) == files_for(bytes, shape, to)) << "seed " << seed;
    ASSERT_EQ(report.checked_bytes, std::ssize(bytes)) << "seed " << seed;
    // An element that two windows share is read for each.
    for (const auto& source : sources)
      ASSERT_LE(source->read_bytes(), source->size_bytes() * 101 / 100) << "seed " << seed;
  }
}

TEST(ColumnScatter, DirectWritesOfWholePagesGiveTheSameBytes) {
  for (int seed = 0; seed < 2; ++seed) {
    Random random(seed);
    const int64_t columns = 2 * random.between(700, 1500);
    const Dims shape{(int64_t{9} << 20) / kWidth / columns, columns};
    const std::string noise = random.bytes(65521);
    std::string bytes;
    while (std::ssize(bytes) < numel_of(shape) * kWidth) bytes += noise;
    bytes.resize(numel_of(shape) * kWidth);
    const ScratchFolder folder({.threads = 3});
    folder.execute(plan_for(Tensor::literal(kType, shape, bytes), 2), {.sync = true});
    ASSERT_TRUE(files_in(folder.path()) == files_for(bytes, shape, 2)) << "seed " << seed;
  }
}

TEST(ColumnScatter, RowsLongerThanTheBufferStillComeOutRight) {
  const Dims shape{5, 60};
  const std::string bytes = Random(1).bytes(numel_of(shape) * kWidth);
  const ScratchFolder folder;
  folder.execute(plan_for(Tensor::literal(kType, shape, bytes), 3), {.window_bytes = 64});
  EXPECT_TRUE(files_in(folder.path()) == files_for(bytes, shape, 3));
}

TEST(ColumnScatter, NoticesACorruptSource) {
  const std::string bytes(8 * 6 * kWidth, 'x');
  const Tensor whole = Tensor::dense(fake_source(bytes, {.crc = ~crc_of(bytes)}), kType, {8, 6});
  const ScratchFolder folder;
  EXPECT_TRUE(
      fails(ErrorKind::kDamaged, "fake.pt", [&] { folder.execute(plan_for(whole, 3), {}); }));
}

}  // namespace
}  // namespace reshard
