// Every reader and writer, in stores that are no disk.
#include <gtest/gtest.h>

#include <atomic>

#include "base/error.h"
#include "formats/registry.h"
#include "support/failures.h"
#include "support/tiny_llama.h"

namespace reshard {
namespace {

class EveryTarget : public testing::TestWithParam<std::string> {
 protected:
  const ConvertOptions options = sharded_as(parse_format(GetParam()).value());
  /// ModelScope's files cannot show how many ranks saved a model that is not one of its own.
  const SourceOptions output{.source_ranks = options.to == Format::kModelScope ? std::optional(1)
                                                                               : std::nullopt};

  /// Fails each call to the store in turn. The output is then whole, or the store is as it was.
  void fail_each_call(Store::Abilities abilities) const {
    const TinyLlama reference(abilities);
    const auto before = reference.store().files();
    convert(TinyLlama::kPath, "mem://out", options, reference.settings());
    const auto after = reference.store().files();
    for (int failing = 0;; ++failing) {
      const auto store = std::make_shared<MemoryStore>(abilities);
      for (const auto& [path, bytes] : before) store->put(path, bytes);
      std::atomic<int> calls = 0;
      store->before_call = [&](std::string_view call, const std::string& path) {
        // The search for a checkpoint passes over folders that it cannot list.
        if (call != "list" && calls++ == failing) throw system_failure("{}: cannot {}", path, call);
      };
      try {
        convert(TinyLlama::kPath, "mem://out", options, {.threads = 1, .stores = {{"mem", store}}});
        // If only the hidden folder could not be removed, the next job does that.
        auto files = store->files();
        std::erase_if(files, [](const auto& file) {
          return file.first.starts_with("/out/.reshard-staging-");
        });
        ASSERT_TRUE(files == after) << "after a failure of call " << failing;
      } catch (const Error& error) {
        ASSERT_TRUE(store->files() == before) << error.what();
      }
      if (calls <= failing) return;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Formats, EveryTarget, testing::ValuesIn(target_names()));

TEST_P(EveryTarget, IsWrittenAndReadInMemory) {
  const TinyLlama llama;
  JobSettings settings = llama.settings();
  settings.verify = true;
  const JobReport report = convert(TinyLlama::kPath, "mem://out", options, settings);
  EXPECT_TRUE(report.is_verified);
  EXPECT_EQ(report.folder, "mem://out");
  // Some targets are a common format with names or side files of their own.
  const std::map<std::string, std::string> read_as{
      {"lightning", "torch"}, {"megatron-bridge", "megatron-dist"}, {"torchtitan", "dcp"}};
  EXPECT_EQ(inspect("mem://out", {output}, settings).format,
            read_as.contains(GetParam()) ? read_as.at(GetParam()) : GetParam());
  EXPECT_TRUE(verify("mem://out", {output}, settings).problems.empty());
  const Comparison comparison =
      diff(TinyLlama::kPath, "mem://out", {.sources = {SourceOptions(), output}}, settings);
  EXPECT_TRUE(comparison.mismatches.empty());
  EXPECT_EQ(comparison.tensors, 21);
}

TEST_P(EveryTarget, HasTheSameBytesInABucket) {
  const TinyLlama anywhere;
  const TinyLlama bucket(MemoryStore::kBucket);
  convert(TinyLlama::kPath, "mem://out", options, anywhere.settings());
  JobSettings settings = bucket.settings();
  settings.verify = true;
  convert(TinyLlama::kPath, "mem://out", options, settings);
  EXPECT_TRUE(bucket.store().files() == anywhere.store().files());
}

TEST_P(EveryTarget, IsWholeOrAbsentAfterAnyFailure) { fail_each_call({}); }

TEST_P(EveryTarget, IsWholeOrAbsentAfterAnyFailureOfABucket) {
  fail_each_call(MemoryStore::kBucket);
}

TEST(Bucket, GetsTheIndexLast) {
  const TinyLlama bucket(MemoryStore::kBucket);
  std::mutex mutex;
  std::string last;
  bucket.store().before_call = [&](std::string_view call, const std::string& path) {
    const std::scoped_lock lock(mutex);
    if (call == "close") last = path;
  };
  convert(TinyLlama::kPath, "mem://out", sharded_as(Format::kDcp), bucket.settings());
  EXPECT_EQ(last, "/out/.metadata");
}

TEST(Bucket, AnEarlierOutputIsReplacedOnlyOnRequestAndLosesItsIndexFirst) {
  const TinyLlama bucket(MemoryStore::kBucket);
  JobSettings settings = bucket.settings();
  convert(TinyLlama::kPath, "mem://out", sharded_as(Format::kDcp), settings);
  const auto before = bucket.store().files();
  const auto again = [&] {
    convert(TinyLlama::kPath, "mem://out", sharded_as(Format::kDcp), settings);
  };
  EXPECT_TRUE(fails(ErrorKind::kExists, "already exists", again));
  std::mutex mutex;
  std::vector<std::string> removed;
  bucket.store().before_call = [&](std::string_view call, const std::string& path) {
    const std::scoped_lock lock(mutex);
    if (call == "remove") removed.push_back(path);
  };
  settings.force = true;
  again();
  EXPECT_EQ(removed.at(0), "/out/.metadata");
  EXPECT_TRUE(bucket.store().files() == before);
}

TEST(Bucket, AJobThatIsTakenOverStopsAndRemovesNothing) {
  const TinyLlama bucket(MemoryStore::kBucket);
  const JobSettings other{.force = true, .stores = bucket.settings().stores};
  std::atomic<bool> has_come = false;
  std::map<std::string, std::string> theirs;
  bucket.store().before_call = [&](std::string_view call, const std::string& path) {
    if (call != "write" || path != "/out/model.safetensors" || has_come.exchange(true)) return;
    merge(TinyLlama::kPath, "mem://out", {.selection = {.dtype = DType::kFloat16}}, other);
    theirs = bucket.store().files();
  };
  EXPECT_TRUE(fails(ErrorKind::kExists, "taken this output over",
                    [&] { merge(TinyLlama::kPath, "mem://out", {}, bucket.settings()); }));
  EXPECT_TRUE(bucket.store().files() == theirs);
}

TEST(Bucket, KeepsTheFilesOfAJobThatCameFirst) {
  const TinyLlama bucket(MemoryStore::kBucket);
  bucket.store().before_call = [&](std::string_view call, const std::string& path) {
    if (call == "open" && path == "/out/model.safetensors") bucket.store().put(path, "theirs");
  };
  EXPECT_THROW(merge(TinyLlama::kPath, "mem://out", {}, bucket.settings()), Error);
  EXPECT_EQ(bucket.store().files().at("/out/model.safetensors"), "theirs");
}

TEST(Bucket, CountsTheBytesOfAFileThatIsItsOwnIndex) {
  const MergeOptions options{.format = WeightsFormat::kTorch};
  const TinyLlama anywhere;
  const TinyLlama bucket(MemoryStore::kBucket);
  const int64_t unchecked =
      merge(TinyLlama::kPath, "mem://out", options, anywhere.settings()).unchecked_bytes;
  EXPECT_GT(unchecked, 0);
  EXPECT_GE(merge(TinyLlama::kPath, "mem://out", options, bucket.settings()).unchecked_bytes,
            unchecked);
}

TEST(Stores, OneThatClaimsToRenameButCannotIsRefused) {
  class WithoutRename final : public MemoryStore {
    void rename(const std::string& from, const std::string& to) override {
      Store::rename(from, to);  // NOLINT(bugprone-parent-virtual-call): This is the default.
    }
  };
  const TinyLlama llama;
  JobSettings settings = llama.settings();
  settings.stores["other"] = std::make_shared<WithoutRename>();
  EXPECT_THROW(merge(TinyLlama::kPath, "other://out", {}, settings), Error);
}

TEST(Stores, OneJobCanReadOneAndWriteAnother) {
  const TinyLlama llama;
  const auto other = std::make_shared<MemoryStore>();
  JobSettings settings = llama.settings();
  settings.stores["other"] = other;
  // The same path in another store is no part of the input.
  merge(TinyLlama::kPath, "other://llama", {}, settings);
  EXPECT_EQ(other->files().size(), 1);
  EXPECT_EQ(digest("other://llama", {}, settings).at(0).digest,
            digest(TinyLlama::kPath, {}, settings).at(0).digest);
  EXPECT_TRUE(
      fails(ErrorKind::kUnsupported, "it is a URL", [&] { inspect("s3://llama", {}, settings); }));
}

}  // namespace
}  // namespace reshard
