#include "containers/yaml.h"

#include <gtest/gtest.h>

#include "base/text.h"
#include "containers/json.h"
#include "support/failures.h"

namespace reshard {
namespace {

std::string as_json(std::string_view yaml) {
  return to_json(parse_yaml(yaml).root, JsonStyle::kCompact);
}

TEST(Yaml, UnquotedScalarsHaveTypesAndQuotedOnesAreText) {
  EXPECT_EQ(as_json("[null, ~, true, False, -3, 1.0e-05, .inf, rope, e, 1.2.3, '3', \"true\"]"),
            R"([null,null,true,false,-3,1e-05,Infinity,"rope","e","1.2.3","3","true"])");
}

TEST(Yaml, BlocksNestWithAnyLineEnding) {
  EXPECT_EQ(as_json("model:\r\n  sizes:\r\n  - 1\r\n  - 2\r\n  none:\r\n"),
            R"({"model":{"sizes":[1,2],"none":null}})");
}

TEST(Yaml, TagsAreNeverActedOn) {
  EXPECT_EQ(as_json("!!python/object/apply:os.system [ls]"), R"(["ls"])");
}

TEST(Yaml, AnAliasSharesItsValue) {
  const Document document = parse_yaml("a: &one [1, 2]\nb: [*one, *one]");
  EXPECT_EQ(document.root.at("b").at(1).identity(), document.root.at("a").identity());
}

TEST(Yaml, NothingIsWrittenThatIsTooLargeToReadBack) {
  Arena arena;
  Value value = arena.string(join(std::vector<std::string>(100'000, "a"), "\n"));
  for (int depth = 0; depth < 150; ++depth) value = arena.dict({{"a", value}});
  EXPECT_TRUE(is_malformed("limit", [&] { to_yaml(value); }));
}

TEST(Yaml, BadTextIsRefused) {
  EXPECT_THROW(parse_yaml("a: [1"), Malformed);
  EXPECT_THROW(parse_yaml("a: &self [*self]"), Malformed);
  EXPECT_THROW(parse_yaml(std::string(100000, '[')), Malformed);
}

}  // namespace
}  // namespace reshard
