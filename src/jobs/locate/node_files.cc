// Lets the ranks of a job read each other's files, where each sees only those of its own node.
#include "base/text.h"
#include "containers/pickle/pickle.h"
#include "jobs/locate/several_folders.h"
#include "kernels/crc.h"
#include "storage/input_file.h"
#include "storage/overlay_store.h"
#include "storage/staging.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

/// This reaches the files of a run's steps, and of their inner folders.
constexpr int kDeepestShared = 5;

/// One rank's copy of a file.
struct RankFile {
  int rank = 0;
  /// The absolute path on that rank.
  std::string path;
  FileStamp stamp;
  /// A number that must be the same for all copies.
  int64_t identity = 0;
};

/// An index is compared by its CRC, and the Trainer's state by its step. Reading all copies of
/// tensor files would cost as much as the job, so those have only their size.
int64_t identity_of(const Location& file) {
  const std::string name = file.filename();
  if (name == "trainer_state.json") return stated_step(parent_of(file)).value_or(-1);
  if (!must_be_equal_everywhere(name)) return 0;
  if (!is_index_file(name) || name.ends_with(".bin")) return stamp_of(file).size_bytes;
  Buffer buffer;
  return crc_of(read_file(file, kLargestPickle, buffer));
}

/// Logs are left out, since a live run keeps adding them.
void add_shared_files(const Location& root, const Path& inner, int depth,
                      std::vector<std::string>& names) {
  for (const std::string& name : Folder::list(path_within(root, inner)).names) {
    const Location path = root / inner / name;
    const FileStatus status = status_of(path);
    if (status.kind == FileStatus::Kind::kFolder && depth > 1) {
      try {
        add_shared_files(root, inner / name, depth - 1, names);
      } catch (const Error&) {
        continue;  // A job that needs the files in a closed folder will say that they are missing.
      }
    } else if (status.kind == FileStatus::Kind::kFile &&
               (must_be_equal_everywhere(name) || kind_of_side_file(name) != SideFile::kUnknown ||
                is_one_of(path.extension(), {".json", ".yaml", ".py", ".jinja"}))) {
      names.push_back(inner / name);
    }
  }
}

class FileOnOtherRank final : public Store::File {
 public:
  FileOnOtherRank(RankFile file, ProcessGroup::ReadFromRank read)
      : file_(std::move(file)), read_(std::move(read)) {}

  FileStatus status() const override {
    return {FileStatus::Kind::kFile, file_.stamp.size_bytes, file_.stamp.version};
  }
  void read(int64_t offset, Bytes into) const override {
    read_(file_.rank, file_.path, offset, into);
  }
  void write(int64_t /*offset*/, std::string_view /*bytes*/) override {
    throw std::logic_error("an input is never written");
  }

 private:
  RankFile file_;
  ProcessGroup::ReadFromRank read_;
};

/// A rank notices by itself when one of its own files changes, so the stamps of others never do.
class FilesOfAllRanks final : public OverlayStore {
 public:
  /// `files` has the copy to read of each file, by its path within the folder.
  FilesOfAllRanks(const Location& folder, std::map<Path, RankFile> files,
                  const ProcessGroup& processes)
      : OverlayStore(folder, /*is_remote=*/true),
        folder_(folder),
        files_(std::move(files)),
        rank_(processes.rank()),
        read_(processes.start_sharing_files()) {
    for (const auto& entry : files_) {
      for (Path inner = entry.first; !inner.empty(); inner = inner.parent_path())
        listings_[inner.parent_path()].insert(inner.filename());
    }
  }

 private:
  FileStatus status_within(const Path& inner, bool follows_links) override {
    if (listings_.contains(inner)) return {FileStatus::Kind::kFolder};
    const auto file = files_.find(inner);
    if (file == files_.end()) return {};
    return file->second.rank == rank_ ? status_of(folder_ / inner, follows_links)
                                      : FileOnOtherRank(file->second, read_).status();
  }

  std::vector<std::string> list_within(const Path& inner) override {
    const auto names = listings_.find(inner);
    if (names == listings_.end()) return {};
    return {names->second.begin(), names->second.end()};
  }

  FileHandle open_within(const Path& inner) override {
    const auto file = files_.find(inner);
    if (file == files_.end() || file->second.rank == rank_)
      return open_handle(folder_ / inner, Mode::kRead);
    return std::make_unique<FileOnOtherRank>(file->second, read_);
  }

  Location folder_;
  std::map<Path, RankFile> files_;
  std::map<Path, std::set<std::string>> listings_;
  int rank_;
  ProcessGroup::ReadFromRank read_;
};

/// Picks the copy that this rank reads. Side files must be the same for all, so they are the lowest
/// rank's. Other files are its own, or else spread over the ranks that have them.
RankFile copy_to_read(const Path& name, std::span<const RankFile> copies, int rank) {
  for (const RankFile& copy : copies) {
    if (copy.identity == copies[0].identity) continue;
    throw damaged("{}: rank {} has another file of this name than rank {}", copy.path, copy.rank,
                  copies[0].rank)
        .with_cause(Cause::kMixedSaves);
  }
  if (!must_be_equal_everywhere(name)) return copies[0];
  const auto own = std::ranges::find(copies, rank, &RankFile::rank);
  return own != copies.end() ? *own : copies[rank % copies.size()];
}

void require_same_step(const Location& folder, const ProcessGroup& processes) {
  std::set<int64_t> steps;
  for (Packet& packet :
       processes.exchange("the step", Packet().put_number(stated_step(folder).value_or(-1))))
    steps.insert(packet.take_number());
  steps.erase(-1);
  if (steps.size() < 2) return;
  throw damaged("{}: one rank has step {} there, and another has step {}", folder, *steps.begin(),
                *steps.rbegin())
      .with_cause(Cause::kMixedSaves);
}

}  // namespace

Location with_files_of_all_ranks(const Location& folder, const ProcessGroup& processes) {
  if (!processes.can_share_files() || !folder.prefix().empty()) return folder;
  std::vector<std::string> names;
  if (is_folder(folder)) add_shared_files(folder, "", kDeepestShared, names);
  const Packet summary = Packet().put_number(crc_of(join(names, "\n")));
  if (std::ranges::all_of(processes.exchange("the files", summary), [&](Packet other) {
        return other.take_number() == Packet(summary).take_number();
      }))
    return folder;

  require_same_step(folder, processes);
  Packet own;
  for (const std::string& name : names) {
    const FileStamp stamp = stamp_of(folder / name);
    own.put_text(name).put_text(absolute(folder / name).string());
    own.put_number(stamp.size_bytes)
        .put_number(stamp.version)
        .put_number(identity_of(folder / name));
  }
  std::map<Path, std::vector<RankFile>> copies;
  std::vector<Packet> packets = processes.exchange("the files", own);
  for (int rank = 0; rank < std::ssize(packets); ++rank) {
    for (Packet& packet = packets[rank]; packet.has_more();) {
      std::vector<RankFile>& of_name = copies[packet.take_text()];
      of_name.push_back({rank,
                         packet.take_text(),
                         {packet.take_number(), packet.take_number()},
                         packet.take_number()});
    }
  }
  std::map<Path, RankFile> files;
  for (const auto& [name, all] : copies)
    files.emplace(name, copy_to_read(name, all, processes.rank()));
  return folder.context().remount(
      folder, std::make_shared<FilesOfAllRanks>(folder, std::move(files), processes));
}

}  // namespace reshard
