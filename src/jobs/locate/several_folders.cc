#include "jobs/locate/several_folders.h"

#include "base/text.h"
#include "containers/dcp/read.h"
#include "state/settings.h"
#include "storage/overlay_store.h"
#include "storage/staging.h"
#include "storage/unfinished_mark.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

Error copies_differ(const std::string& copy, const std::string& first) {
  return damaged("{}: it differs from {}, and both should be the same file", copy, first)
      .with_cause(Cause::kMixedSaves)
      .with_hint("the folders may be of different saves");
}

/// A file that several folders have. Each range is read from all copies, and compared.
class ComparedFile final : public Store::File {
 public:
  explicit ComparedFile(std::span<const Location> copies) {
    for (const Location& copy : copies)
      copies_.emplace_back(copy.string(), open_handle(copy, Store::Mode::kRead));
  }

  FileStatus status() const override { return copies_[0].second->status(); }
  bool may_stay_open() const override { return copies_.back().second->may_stay_open(); }
  void write(int64_t /*offset*/, std::string_view /*bytes*/) override {
    throw std::logic_error("an input is never written");
  }

  void read(int64_t offset, Bytes into) const override {
    copies_[0].second->read(offset, into);
    std::string block;
    for (const auto& [name, copy] : std::span(copies_).subspan(1)) {
      for (size_t done = 0; done < into.size(); done += block.size()) {
        block.resize(std::min<size_t>(into.size() - done, 4 * kWindowBytes));
        copy->read(offset + static_cast<int64_t>(done), block);
        if (block != std::string_view(&into[done], block.size()))
          throw copies_differ(name, copies_[0].first);
      }
    }
  }

 private:
  std::vector<std::pair<std::string, FileHandle>> copies_;
};

class JoinedFolders final : public OverlayStore {
 public:
  explicit JoinedFolders(std::vector<Location> folders)
      : OverlayStore(folders[0], std::ranges::any_of(folders,
                                                     [](const Location& one) {
                                                       return one.store().abilities().is_remote;
                                                     })),
        folders_(std::move(folders)) {}

 private:
  /// The first folder's path is given if none has the file.
  Location first_copy(const Path& inner) const {
    for (const Location& folder : folders_) {
      if (is_present(path_within(folder, inner))) return path_within(folder, inner);
    }
    return path_within(folders_[0], inner);
  }

  FileStatus status_within(const Path& inner, bool follows_links) override {
    return status_of(first_copy(inner), follows_links);
  }

  std::vector<std::string> list_within(const Path& inner) override {
    std::set<std::string> names;
    for (const Location& folder : folders_) {
      if (!is_folder(path_within(folder, inner))) continue;
      for (std::string& name : list_folder(path_within(folder, inner)))
        names.insert(std::move(name));
    }
    return {names.begin(), names.end()};
  }

  FileHandle open_within(const Path& inner) override {
    std::vector<Location> copies{first_copy(inner)};
    for (const Location& folder : folders_) {
      const Location copy = folder / inner;
      if (!must_be_equal_everywhere(inner) || !is_present(copy) || is_same_file(copy, copies[0]))
        continue;
      if (stamp_of(copy).size_bytes != stamp_of(copies[0]).size_bytes)
        throw copies_differ(copy.string(), copies[0].string());
      copies.push_back(copy);
    }
    return std::make_unique<ComparedFile>(copies);
  }

  std::vector<Location> folders_;
};

std::vector<Location> all_folders(const Location& folder, std::span<const std::string> others) {
  std::vector<Location> folders{folder};
  for (const std::string& other : others)
    folders.push_back(absolute(folder.context().locate(other)));
  return folders;
}

}  // namespace

std::optional<int64_t> stated_step(const Location& folder) {
  for (const Location& one : {folder, absolute(folder).lexically_normal().parent_path()}) {
    if (const Location state = one / "trainer_state.json"; is_file(state))
      return Settings::from_json(state).count("global_step");
    for (const char* pattern :
         {"checkpoint-#", "global_step#", "global_step_#", "step-#", "step_#", "iter_#"}) {
      if (const auto numbers = match_numbered(pattern, own_name(one))) return numbers->front();
    }
  }
  return std::nullopt;
}

void require_one_step(const Location& folder, std::span<const std::string> others,
                      const Path& inner) {
  if (others.empty()) return;
  std::map<int64_t, std::string> by_step;
  for (const Location& root : all_folders(folder, others)) {
    const Location one = path_within(root, inner);
    if (const std::optional<int64_t> step = stated_step(one))
      by_step.emplace(*step, formatted("step {}: {}", *step, one));
  }
  if (by_step.size() < 2) return;
  throw damaged("the folders are of different saves:")
      .with_details(mapped(by_step, [](const auto& entry) { return entry.second; }))
      .with_cause(Cause::kMixedSaves)
      .with_hint("");
}

bool must_be_equal_everywhere(const Path& file) {
  const std::string name = file.filename();
  if (kind_of_side_file(name) != SideFile::kUnknown) return false;
  return is_dcp_file(name) || is_index_file(file) ||
         is_one_of(file.extension().string(), {".pt", ".pth", ".bin", ".ckpt", ".safetensors"});
}

Location with_folders(const Location& folder, std::span<const std::string> others) {
  if (others.empty()) return folder;
  std::vector<Location> folders = all_folders(folder, others);
  for (const Location& one : folders) {
    if (!is_folder(one))
      throw not_found("{}: it is no folder, and {} joins folders", one, option::kWith);
    if (const auto unfinished = unfinished_upload_of(one, {})) throw Error(*unfinished);
  }
  require_one_step(folder, others, "");
  return folder.context().remount(folder, std::make_shared<JoinedFolders>(std::move(folders)));
}

}  // namespace reshard
