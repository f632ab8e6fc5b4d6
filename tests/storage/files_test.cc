#include "storage/files.h"

#include "support/failures.h"
#include "support/files.h"

namespace reshard {
namespace {

/// A real folder of this size would take minutes to make.
class CrowdedStore : public MemoryStore {
 public:
  std::vector<std::string> list(const std::string& /*folder*/) override {
    return std::vector<std::string>(1'000'001);
  }
};

TEST(Folder, HasALimitOnItsNames) {
  const auto context = make_context({.stores = {{"mem", std::make_shared<CrowdedStore>()}}});
  const Location folder = context->locate("mem://full");
  EXPECT_TRUE(
      fails(ErrorKind::kUnsupported, "limit of 1000000 names", [&] { Folder::list(folder); }));
}

}  // namespace
}  // namespace reshard
