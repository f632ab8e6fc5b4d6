#include "base/text.h"

#include <algorithm>

#include "support/failures.h"
#include "support/random.h"

namespace reshard {
namespace {

TEST(Printable, KeepsOrdinaryText) { EXPECT_EQ(printable("модель 模型 🙂"), "модель 模型 🙂"); }

TEST(Printable, SpellsOutWhatCouldDriveATerminal) {
  EXPECT_EQ(printable("a\n\x1B[2J\x7F"), R"(a\x0a\x1b[2J\x7f)");
  EXPECT_EQ(printable("\xC2\x9B"), R"(\u009b)");
  EXPECT_EQ(printable("\xE2\x80\xAE\xE2\x80\xAC"), R"(\u202e\u202c)");
}

TEST(Printable, SpellsOutOverlongSurrogateAndCutSequences) {
  EXPECT_EQ(printable("\xC0\x8A"), R"(\xc0\x8a)");
  EXPECT_EQ(printable("\xED\xA0\x80"), R"(\xed\xa0\x80)");
  EXPECT_EQ(printable("\xF4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");
  EXPECT_EQ(printable("\xE6\xA8"), R"(\xe6\xa8)");
}

TEST(Printable, MakesAnyBytesSafeInOnePass) {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const std::string text = printable(random.bytes(24));
    ASSERT_TRUE(is_utf8(text));
    ASSERT_EQ(printable(text), text);
  }
}

TEST(Error, TextFromAFileCannotForgeALine) {
  EXPECT_STREQ(damaged("{}", "a\nb").with_details({"c\r"}).with_hint("d").what(),
               "a\\x0ab\n  c\\x0d\nhint: d");
}

TEST(ParseBytes, TakesDecimalAndBinaryUnits) {
  EXPECT_EQ(parse_bytes("5GB"), 5'000'000'000);
  EXPECT_EQ(parse_bytes(" 1.5 GiB "), int64_t{3} << 29);
  EXPECT_EQ(parse_bytes("2k"), 2000);
  EXPECT_EQ(parse_bytes("7b"), 7);
  EXPECT_EQ(parse_bytes("123"), 123);
}

TEST(ParseBytes, RefusesWhatIsNoSize) {
  for (const char* text : {"", "GB", "0", "-1GB", "5XB", "5GBs", "nan", "inf", "1e30", "1,5GB"}) {
    EXPECT_EQ(parse_bytes(text), std::nullopt) << text;
  }
}

TEST(HumanBytes, NeverShowsAThousandOfAUnit) {
  EXPECT_EQ(human_bytes(999), "999 B");
  EXPECT_EQ(human_bytes(999'999), "1.0 MB");
  EXPECT_EQ(human_bytes(INT64_MAX), "9.2 EB");
}

TEST(MatchNumbered, GivesTheNumbersOfAWholeMatch) {
  EXPECT_EQ(match_numbered("__#_#.distcp", "__12_003.distcp"), (Dims{12, 3}));
  for (const char* name :
       {"__1_.distcp", "__-1_0.distcp", "__1_0.distcp.tmp", "__99999999999999999999_0.distcp"}) {
    EXPECT_EQ(match_numbered("__#_#.distcp", name), std::nullopt) << name;
  }
}

TEST(EndsInComponent, NeedsADotBeforeTheSuffix) {
  EXPECT_TRUE(ends_in_component("model.wte", "wte"));
  EXPECT_TRUE(ends_in_component("wte", "wte"));
  EXPECT_FALSE(ends_in_component("model.xwte", "wte"));
}

TEST(NaturalLess, OrdersNumbersByValue) {
  const std::vector<std::string> names{
      "", "step", "step-2", "step-9", "step-9.b", "step-10", "step-99999999999999999999", "step-a"};
  EXPECT_TRUE(std::ranges::is_sorted(names, natural_less));
}

TEST(NaturalLess, IsATotalOrder) {
  Random random(1);
  std::vector<std::string> names(150);
  for (std::string& name : names) {
    for (int64_t i = random.between(0, 4); i > 0; --i) {
      name += random.pick({'0', '1', '9', '-', 'a', '\xC3'});
    }
  }
  std::ranges::sort(names, natural_less);
  for (size_t i = 0; i < names.size(); ++i) {
    for (size_t later = i; later < names.size(); ++later) {
      ASSERT_EQ(natural_less(names[i], names[later]), names[i] != names[later]);
      ASSERT_FALSE(natural_less(names[later], names[i]));
    }
  }
}

}  // namespace
}  // namespace reshard
