#include <gtest/gtest.h>

#include <numeric>

#include "reshard/reshard.h"
#include "support/failures.h"
#include "support/files.h"

namespace reshard {
namespace {

class BuiltCheckpoint : public testing::TestWithParam<Format> {
 protected:
  BuiltCheckpoint() {
    std::iota(weight.begin(), weight.end(), 0.0F);
    std::iota(moment.begin(), moment.end(), 100.0F);
    builder.add_weight({"w", DType::kFloat32, {5, 4}}, std::as_bytes(std::span(weight)));
    builder.add_slot("w", {"exp_avg", DType::kFloat32, {5, 4}}, std::as_bytes(std::span(moment)));
    builder.add_group({"w"}, {{"lr", 0.01}, {"betas", std::vector{0.9, 0.99}}});
  }

  CheckpointReader written() {
    const JobSettings& settings = folder.context().settings();
    builder.write("mem://out", {.to = GetParam(), .dp = 3}, settings);
    return CheckpointReader("mem://out", {}, settings);
  }

  std::vector<float> weight = std::vector<float>(20);
  std::vector<float> moment = std::vector<float>(20);
  CheckpointBuilder builder;
  ScratchFolder folder;
};

INSTANTIATE_TEST_SUITE_P(TrainingFormats, BuiltCheckpoint,
                         testing::Values(Format::kDcp, Format::kFsdp, Format::kFsdpFull));

TEST_P(BuiltCheckpoint, GivesABoxThatCrossesShards) {
  std::vector<float> box(6);
  written().read(Part::kModel, "w", {1, 2}, {3, 2}, std::as_writable_bytes(std::span(box)));
  EXPECT_EQ(box, (std::vector<float>{6, 7, 10, 11, 14, 15}));
}

TEST_P(BuiltCheckpoint, KeepsItsOptimizerState) {
  const CheckpointReader reader = written();
  const std::vector<TensorInfo> slots = reader.list(Part::kOptimizer);
  ASSERT_EQ(slots.size(), 1);
  EXPECT_EQ(slots[0].name, "state.w.exp_avg");
  std::vector<float> read(20);
  reader.read(Part::kOptimizer, slots[0].name, std::as_writable_bytes(std::span(read)));
  EXPECT_EQ(read, moment);
}

TEST_P(BuiltCheckpoint, RefusesWrongNamesBoxesAndBuffers) {
  const CheckpointReader reader = written();
  std::vector<std::byte> buffer(16);
  EXPECT_TRUE(fails(ErrorKind::kNotFound, "'v'", [&] { reader.read(Part::kModel, "v", buffer); }));
  EXPECT_TRUE(fails(ErrorKind::kUsage, "'w'", [&] { reader.read(Part::kModel, "w", buffer); }));
  EXPECT_TRUE(fails(ErrorKind::kUsage, "'w'",
                    [&] { reader.read(Part::kModel, "w", {4, 0}, {2, 2}, buffer); }));
  EXPECT_TRUE(fails(ErrorKind::kUsage, "'v'",
                    [&] { builder.add_weight({"v", DType::kFloat32, {5}}, buffer); }));
  EXPECT_TRUE(fails(ErrorKind::kUsage, "'w'",
                    [&] { builder.add_weight({"w", DType::kFloat32, {4}}, buffer); }));
}

}  // namespace
}  // namespace reshard
