#include "storage/staging.h"

#include "support/failures.h"
#include "support/files.h"

namespace reshard {
namespace {

using Names = std::vector<std::string>;

std::vector<Output> stage(const Staging& staging, const Names& names) {
  std::vector<Output> outputs;
  for (const std::string& name : names) {
    const Location file = staging.path_for(outputs.emplace_back(Output{name}));
    make_folder(file.parent_path());
    open_handle(file, Store::Mode::kCreate)->write(0, "new");
  }
  return outputs;
}

void commit(Staging& staging, const std::vector<Output>& outputs, const Names& displaced = {}) {
  staging.seal(outputs);
  staging.commit([&] { return displaced; }, /*sync=*/true);
}

void publish(const Location& folder, const Names& names, const Names& displaced = {}) {
  Staging staging(folder);
  commit(staging, stage(staging, names), displaced);
}

/// What a job leaves if it is killed while it writes: its files, with nobody holding the lock.
Location leave_abandoned(const Location& folder) {
  const ScratchFolder elsewhere;
  const Staging staging(elsewhere.path());
  stage(staging, {"a"});
  for (const auto& [name, bytes] : files_in(elsewhere.path())) put_file(folder / name, bytes);
  return folder / list_folder(elsewhere.path()).at(0);
}

TEST(Staging, ACommitLeavesTheOutputsAndNothingElse) {
  const ScratchFolder folder;
  publish(folder / "made/for/it/", {"a", "sub/b"});
  EXPECT_EQ(files_in(folder / "made/for/it"), (Files{{"a", "new"}, {"sub/b", "new"}}));
  EXPECT_EQ(list_folder(folder / "made/for/it"), (Names{"a", "sub"}));
}

TEST(Staging, WithoutACommitEvenItsFoldersGo) {
  const ScratchFolder folder;
  make_folder(folder / "mine");
  {
    const Staging staging(folder / "mine/made/for/it");
    stage(staging, {"a"});
    EXPECT_FALSE(is_present(folder / "mine/made/for/it/a"));
  }
  EXPECT_EQ(list_folder(folder / "mine"), Names{});
}

TEST(Staging, AFolderThatOthersHaveUsedMeanwhileStays) {
  const ScratchFolder folder;
  {
    const Staging staging(folder / "made");
    put_file(folder / "made/theirs", "kept");
  }
  EXPECT_EQ(files_in(folder.path()), (Files{{"made/theirs", "kept"}}));
}

TEST(Staging, OnlyDisplacedFilesGiveWay) {
  for (const Names& names : {Names{"a"}, Names{"a", "b"}}) {
    const ScratchFolder folder;
    for (const char* name : {"a", "stale", "other"}) put_file(folder / name, "old");
    publish(folder.path(), names, {"stale", "a", "absent"});
    Files expected{{"other", "old"}};
    for (const std::string& name : names) expected[name] = "new";
    EXPECT_EQ(files_in(folder.path()), expected);
  }
}

TEST(Staging, AFileInTheWayPutsEverythingBack) {
  const ScratchFolder folder;
  for (const char* name : {"a", "old/stale", "index"}) put_file(folder / name, name);
  const Files before = files_in(folder.path());
  EXPECT_TRUE(fails(ErrorKind::kExists, "index",
                    [&] { publish(folder.path(), {"a", "sub/b", "index"}, {"a", "old/stale"}); }));
  EXPECT_EQ(files_in(folder.path()), before);
  EXPECT_EQ(list_folder(folder.path()), (Names{"a", "index", "old"}));
}

TEST(Staging, AFailedRenamePutsEverythingBack) {
  for (const Names& names : {Names{"a"}, Names{"b", "a"}}) {
    const ScratchFolder folder;
    for (const char* name : {"a", "b"}) put_file(folder / name, "old");
    {
      Staging staging(folder.path());
      const std::vector<Output> outputs = stage(staging, names);
      remove_tree(staging.path_for(outputs.back()));
      EXPECT_THROW(commit(staging, outputs, {"b", "a"}), Error);
    }
    EXPECT_EQ(files_in(folder.path()), (Files{{"a", "old"}, {"b", "old"}}));
  }
}

TEST(Staging, ALinkIsReplacedAndItsTargetKept) {
  std::string on_disk = testing::TempDir() + "reshard-test-XXXXXX";
  ASSERT_NE(::mkdtemp(on_disk.data()), nullptr);
  const Location folder = make_context()->locate(on_disk);
  open_handle(folder / "blob", Store::Mode::kCreate)->write(0, "old");
  std::filesystem::create_symlink("blob", (folder / "a").path());
  publish(folder, {"a"}, {"a"});
  EXPECT_EQ(files_in(folder), (Files{{"a", "new"}, {"blob", "old"}}));
  remove_tree(folder);
}

TEST(Staging, WhatKilledJobsLeftIsClearedButNotWhatLiveOnesHold) {
  const ScratchFolder folder;
  const Location abandoned = leave_abandoned(folder.path());
  Staging live(folder.path());
  const std::vector<Output> outputs = stage(live, {"a"});
  Staging(folder.path()).clear_abandoned();
  EXPECT_FALSE(is_present(abandoned));
  commit(live, outputs);
  EXPECT_EQ(contents_of(folder / "a"), "new");
}

TEST(Staging, TheEarlierOutputOfAJobKilledInItsCommitGoesBackUnlessSomethingIsInTheWay) {
  const ScratchFolder folder;
  const Location abandoned = leave_abandoned(folder.path());
  put_file(abandoned / "displaced/a", "old");
  put_file(abandoned / "whole/a", "new");
  put_file(abandoned / "commit", std::string("0/a") + '\0');
  put_file(folder / "a", "the user's");
  Staging(folder.path()).clear_abandoned();
  EXPECT_EQ(contents_of(folder / "a"), "the user's");
  remove_tree(folder / "a");
  Staging(folder.path()).clear_abandoned();
  EXPECT_EQ(files_in(folder.path()), (Files{{"a", "old"}}));
}

}  // namespace
}  // namespace reshard
