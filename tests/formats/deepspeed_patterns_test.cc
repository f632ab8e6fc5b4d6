#include <gtest/gtest.h>

#include "formats/deepspeed/patterns.h"

namespace reshard::deepspeed {
namespace {

TEST(DeepSpeedPatterns, RepetitionsThatMultiplyAreRefused) {
  Arena arena;
  EXPECT_EQ(Patterns(arena.list({arena.string(R"(\d{1,3}\.mlp)")})).find("12.mlp.weight"), 0U);
  EXPECT_THROW(Patterns(arena.list({arena.string("((a{40}){40}){40}")})), Malformed);
}

}  // namespace
}  // namespace reshard::deepspeed
