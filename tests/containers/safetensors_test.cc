#include "containers/safetensors.h"

#include "containers/binary.h"
#include "engine/read/gather.h"
#include "support/failures.h"
#include "support/files.h"

namespace reshard {
namespace {

std::string file_of(const std::string& header, const std::string& data) {
  std::string length;
  append_field<int64_t>(length, header.size());
  return length + header + data;
}

std::vector<NamedTensor> tensors_in(const std::string& bytes) {
  return read_safetensors(memory_source(bytes, "model.safetensors")).tensors;
}

std::string entry(std::string_view name, int size, int begin, int end) {
  return formatted(R"("{}":{{"dtype":"U8","shape":[{}],"data_offsets":[{},{}]}})", name, size,
                   begin, end);
}

TEST(Safetensors, IsWrittenAlignedWithTheWidestTypesFirst) {
  const std::string header = R"({"__metadata__":{"format":"pt"},)"
                             R"("scalar":{"dtype":"F32","shape":[],"data_offsets":[0,4]},)"
                             R"("empty":{"dtype":"BF16","shape":[0,2],"data_offsets":[4,4]},)"
                             R"("pairs":{"dtype":"F4","shape":[6],"data_offsets":[4,7]}})";
  const std::string bytes =
      written(lay_out_safetensors({{"pairs", Tensor::literal(DType::kFloat4E2M1x2, {3}, "xyz")},
                                   {"empty", Tensor::zeros(DType::kBFloat16, {0, 2})},
                                   {"scalar", Tensor::literal(DType::kFloat32, {}, "abcd")}}));
  EXPECT_EQ(bytes, file_of(header + std::string(-header.size() % 8, ' '), "abcdxyz"));
  EXPECT_TRUE(starts_like_safetensors(bytes));

  std::string listing;
  for (const auto& [name, tensor] : tensors_in(bytes)) {
    listing += formatted("{} {} {};", name, tensor.describe(), read_bytes(tensor));
  }
  EXPECT_EQ(listing, "scalar float32[] abcd;empty bfloat16[0, 2] ;pairs float4_e2m1fn_x2[3] xyz;");
}

TEST(Safetensors, RefusesWhatItCannotHold) {
  const Tensor plain = Tensor::zeros(DType::kFloat32, {1});
  for (const NamedTensor& named :
       {NamedTensor{"wide", Tensor::zeros(DType::kComplex128, {1})},
        NamedTensor{"__metadata__", plain}, NamedTensor{"\xFF", plain}}) {
    EXPECT_TRUE(fails(ErrorKind::kUnsupported, "Selection::exclude",
                      [&] { lay_out_safetensors({named}); }));
  }
}

TEST(Safetensors, EveryDataByteMustBelongToOneTensor) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {entry("a", 1, 0, 1) + "," + entry("b", 2, 2, 4), "a gap"},
      {entry("a", 3, 0, 3) + "," + entry("b", 2, 2, 4), "an overlap"},
      {entry("a", 2, 0, 2) + "," + entry("a", 2, 2, 4), "listed twice"},
      {entry("a", 3, 0, 3), "belong to no tensor"},
      {entry("a", 3, 0, 4), "but has 4 bytes"},
      {entry("a", 5, 0, 5), "truncated"},
      {entry("a", 4, -1, 3), "impossible offsets"}};
  for (const auto& [entries, words] : cases) {
    const std::string bytes = file_of("{" + entries + "}", "abcd");
    EXPECT_TRUE(fails(ErrorKind::kDamaged, words, [&] { tensors_in(bytes); }));
  }
}

TEST(Safetensors, DamageNeverMovesTheData) {
  const std::string bytes =
      file_of("{" + entry("a", 1, 0, 1) + "," + entry("b", 2, 1, 3) + "}", "xyz");
  expect_truncations_refused(bytes, tensors_in);
  try_changed_bytes(bytes, Changes::kBitsAndExtremes, [](const std::string& changed) {
    std::string data;
    for (const NamedTensor& named : tensors_in(changed)) data += read_bytes(named.tensor);
    EXPECT_EQ(data, changed.substr(changed.size() - 3));
  });
}

}  // namespace
}  // namespace reshard
