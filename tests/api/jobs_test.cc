// What a C++ caller gets from jobs: typed errors, and jobs that share nothing.
#include <gtest/gtest.h>

#include <future>
#include <latch>

#include "support/failures.h"
#include "support/tiny_llama.h"

namespace reshard {
namespace {

Error error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("nothing was thrown");
}

TEST(TwoJobs, CancellingOneLeavesTheOtherRight) {
  const TinyLlama llama;
  // Both are in the middle of their writing when one is cancelled.
  std::latch both_write(2);
  std::stop_source stop;
  llama.store().before_call = [&](std::string_view call, const std::string& path) {
    if (call != "close" || !path.ends_with("/probe")) return;
    both_write.arrive_and_wait();
    stop.request_stop();
  };
  JobSettings cancelled = llama.settings();
  cancelled.stop = stop.get_token();
  std::future<Error> first = std::async(std::launch::async, [&] {
    return error_of(
        [&] { convert(TinyLlama::kPath, "mem://first", sharded_as(Format::kDcp), cancelled); });
  });
  convert(TinyLlama::kPath, "mem://second", sharded_as(Format::kDcp), llama.settings());

  EXPECT_EQ(first.get().kind(), ErrorKind::kCancelled);
  EXPECT_EQ(llama.store().status("/first", false).kind, FileStatus::Kind::kMissing);
  EXPECT_TRUE(diff(TinyLlama::kPath, "mem://second", {}, llama.settings()).mismatches.empty());
}

TEST(Averaging, OneModelWithItselfGivesThatModel) {
  const TinyLlama llama;
  average({TinyLlama::kPath, TinyLlama::kPath, TinyLlama::kPath}, "mem://mean",
          {.weights = {1, 2, 4}, .output = sharded_as(Format::kDcp)}, llama.settings());
  EXPECT_TRUE(diff(TinyLlama::kPath, "mem://mean", {}, llama.settings()).mismatches.empty());
}

TEST(Cancelling, StopsJobsThatOnlyRead) {
  const TinyLlama llama;
  std::stop_source stop;
  stop.request_stop();
  JobSettings settings = llama.settings();
  settings.stop = stop.get_token();
  const char* path = TinyLlama::kPath;
  EXPECT_EQ(error_of([&] { inspect(path, {}, settings); }).kind(), ErrorKind::kCancelled);
  EXPECT_EQ(error_of([&] { verify(path, {}, settings); }).kind(), ErrorKind::kCancelled);
  EXPECT_EQ(error_of([&] { diff(path, path, {}, settings); }).kind(), ErrorKind::kCancelled);
}

TEST(Diff, RefusesAVocabularyWithoutTokens) {
  const TinyLlama llama;
  const char* path = TinyLlama::kPath;
  for (const int64_t tokens : {0, -1}) {
    EXPECT_EQ(error_of([&] { diff(path, path, {.vocab_size = tokens}, llama.settings()); }).kind(),
              ErrorKind::kUsage);
  }
}

TEST(Errors, NameOptionsAsFields) {
  const TinyLlama llama;
  merge(TinyLlama::kPath, "mem://out", {}, llama.settings());
  const Error error = error_of([&] { merge(TinyLlama::kPath, "mem://out", {}, llama.settings()); });
  EXPECT_EQ(error.hint(), "write somewhere else, or pass JobSettings::force = true");
  ASSERT_EQ(error.options().size(), 1);
  EXPECT_EQ(error.options()[0].name, "force");
}

TEST(Errors, GiveTheFileAndTheCause) {
  const TinyLlama llama;
  merge(TinyLlama::kPath, "mem://model.pt", {}, llama.settings());
  std::string bytes = llama.store().files().at("/model.pt");
  const float element = 100;
  bytes.at(bytes.find(std::string_view(reinterpret_cast<const char*>(&element), sizeof element))) ^=
      1;
  llama.store().put("/model.pt", bytes);

  const Error error = error_of([&] { merge("mem://model.pt", "mem://out", {}, llama.settings()); });
  EXPECT_EQ(error.cause(), Cause::kChecksum);
  EXPECT_EQ(error.file(), "mem://model.pt");
  const Verdict verdict = verify("mem://model.pt", {}, llama.settings());
  ASSERT_EQ(verdict.problems.size(), 1);
  EXPECT_EQ(verdict.problems[0].kind, Problem::Kind::kChecksum);
}

TEST(Errors, GiveTheTensor) {
  const TinyLlama llama;
  const MergeOptions narrow{.selection = {.include = {"lm_head.*"}, .dtype = DType::kFloat8E4M3}};
  EXPECT_EQ(
      error_of([&] { merge(TinyLlama::kPath, "mem://out", narrow, llama.settings()); }).tensor(),
      "lm_head.weight");
}

}  // namespace
}  // namespace reshard
