#include "containers/json.h"

#include <cmath>

#include "support/failures.h"

namespace reshard {
namespace {

std::string compact(Value value) { return to_json(value, JsonStyle::kCompact); }
std::string rewritten(const std::string& text) { return compact(parse_json(text).root); }

const char* const kSample = R"({"z":[1,-2.5,true,null,NaN],"a":{"é\"":-Infinity},"":[]})";

TEST(Json, KeepsTheOrderOfKeysAndPythonsSpecialNumbers) {
  EXPECT_EQ(rewritten(kSample), kSample);
  EXPECT_TRUE(std::isnan(parse_json("NaN").root.real()));
}

TEST(Json, SpecialWordsInStringsAreText) {
  const std::string text = R"(["NaN","\"Infinity","\\",Infinity])";
  EXPECT_EQ(rewritten(text), text);
}

TEST(Json, IntegersAreExactAsFarAsTheyFit) {
  const Document numbers = parse_json("[9223372036854775807, 9223372036854775808]");
  EXPECT_EQ(numbers.root.at(0).integer(), INT64_MAX);
  EXPECT_THROW(numbers.root.at(1).integer(), Malformed);
}

TEST(Json, NumbersBeyondADoubleAreInfiniteAsInPython) {
  EXPECT_EQ(rewritten("[2e308,-1.8e308,1e-400]"), "[Infinity,-Infinity,0.0]");
}

TEST(Json, HalfOfASurrogatePairIsRefused) {
  EXPECT_THROW(parse_json(R"(["\udc80"])"), Malformed);
  EXPECT_EQ(parse_json(R"(["\ud55c"])").root.at(0).text(), "\ud55c");
}

TEST(Json, TheLastOfEqualKeysCounts) {
  EXPECT_EQ(parse_json(R"({"a": 1, "a": 2})").root.at("a").integer(), 2);
}

TEST(Json, TheIndentedStyleIsAscii) {
  EXPECT_EQ(to_json(parse_json(R"({"é":[1],"b":{}})").root, JsonStyle::kIndented),
            "{\n  \"\\u00E9\": [\n    1\n  ],\n  \"b\": {}\n}\n");
}

TEST(Json, KeysOfAPickledDictAreQuotedAsPythonDoes) {
  Arena arena;
  const Value dict = arena.dict();
  arena.insert(dict, arena.integer(7), Value());
  EXPECT_EQ(compact(dict), R"({"7":null})");
}

TEST(Json, NestingIsBoundedBothWays) {
  EXPECT_TRUE(is_malformed("nested", [] { parse_json(std::string(100000, '[')); }));
  Arena arena;
  const Value cycle = arena.list();
  arena.append(cycle, cycle);
  EXPECT_TRUE(is_malformed("nested", [&] { compact(cycle); }));
}

TEST(Json, DamageIsRefusedOrGivesSomeOtherValue) {
  expect_truncations_refused(kSample, rewritten);
  try_changed_bytes(kSample, Changes::kBitsAndExtremes, rewritten);
  EXPECT_THROW(parse_json("{} {}"), Malformed);
  EXPECT_THROW(parse_json("1e999"), Malformed);
}

}  // namespace
}  // namespace reshard
