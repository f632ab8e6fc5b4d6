#include "models/blocks/fusion.h"

#include "engine/read/gather.h"
#include "support/failures.h"
#include "support/random.h"

namespace reshard {
namespace {

using enum DType;

/// The master copy is the weight over again, so that it shows whether both are treated alike.
Parameter parameter_of(std::string name, const Dims& shape, const std::string& bytes) {
  return {.name = std::move(name),
          .weight = Tensor::literal(kUInt8, shape, bytes),
          .master = Tensor::literal(kUInt8, shape, bytes)};
}

void expect_same(const std::vector<Parameter>& found, const std::vector<Parameter>& expected) {
  ASSERT_EQ(found.size(), expected.size());
  for (size_t i = 0; i < found.size(); ++i) {
    const Tensor& weight = expected[i].weight.value();
    EXPECT_EQ(found[i].name, expected[i].name);
    for (const Tensor& tensor : {found[i].weight.value(), found[i].master.value()}) {
      EXPECT_EQ(tensor.shape(), weight.shape());
      EXPECT_TRUE(read_bytes(tensor) == read_bytes(weight)) << found[i].name;
    }
  }
}

TEST(Fusion, EachGroupHasAStretchOfEachMember) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Fusion fusion{"qkv", {{"q", random.between(1, 4)}, {"k"}, {"v"}}, random.between(1, 4)};
    const int64_t unit = random.between(1, 3);
    // A bias has no columns.
    const int64_t row_bytes = random.between(1, 4);
    const auto named = [&](const std::string& module, const std::string& bytes) {
      Dims shape{std::ssize(bytes) / row_bytes};
      if (row_bytes > 1) shape.push_back(row_bytes);
      return parameter_of("layer." + module + ".weight", shape, bytes);
    };
    std::string fused;
    std::vector<std::string> members(fusion.members.size());
    for (int64_t group = 0; group < fusion.groups; ++group) {
      for (size_t i = 0; i < members.size(); ++i) {
        const std::string stretch = random.bytes(fusion.members[i].share * unit * row_bytes);
        members[i] += stretch;
        fused += stretch;
      }
    }
    const Parameter other = named("qkv_norm", fused);
    const std::vector together{named("qkv", fused), other};
    const std::vector apart{named("q", members[0]), named("k", members[1]), named("v", members[2]),
                            other};

    std::vector<Parameter> parameters = together;
    fusion.take_apart(parameters);
    expect_same(parameters, apart);
    parameters = apart;
    fusion.put_together(parameters);
    expect_same(parameters, together);
  }
}

TEST(Fusion, RefusesRowsThatDoNotDivideAndAMissingMember) {
  const Fusion fusion{"fc1", {{"gate"}, {"up"}}};
  std::vector odd{parameter_of("mlp.fc1.bias", {3}, "abc")};
  EXPECT_TRUE(is_malformed("'mlp.fc1.bias'", [&] { fusion.take_apart(odd); }));
  std::vector lone{parameter_of("mlp.gate.bias", {3}, "abc")};
  EXPECT_TRUE(is_malformed("'mlp.up.bias' is missing", [&] { fusion.put_together(lone); }));
}

TEST(WithRowsPermuted, TurnsRotaryPairsIntoHalvesWithinEachHead) {
  const Parameter pairs = parameter_of("wq", {8, 2}, "aaAAbbBBccCCddDD");
  expect_same({with_rows_permuted(pairs, {2, 2, 2}, {0, 2, 1})},
              {parameter_of("wq", {8, 2}, "aabbAABBccddCCDD")});
  EXPECT_TRUE(is_malformed("4 rows", [&] { with_rows_permuted(pairs, {2, 2}, {1, 0}); }));
}

}  // namespace
}  // namespace reshard
