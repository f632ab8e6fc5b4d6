#include "storage/input_file.h"

#include <shared_mutex>

#include "base/prefetcher.h"
#include "base/text.h"

namespace reshard {
namespace {

/// Serves reads that no plan has foreseen from a remote file. While they follow each other, it
/// fetches as much ahead as they have covered so far.
class SequentialReader {
 public:
  void read(const Source& file, int64_t offset, Bytes into) {
    constexpr int64_t kLargestStep = 8192;
    const int64_t size = std::ssize(into);
    const bool follows = offset >= block_begin_ && offset <= last_end_ + kLargestStep;
    covered_bytes_ =
        follows ? covered_bytes_ + std::max<int64_t>(offset + size - last_end_, 0) : size;
    last_end_ = offset + size;
    if (offset >= block_begin_ && offset < block_begin_ + std::ssize(block_)) {
      const auto held = block_.subspan(offset - block_begin_);
      const size_t count = std::min(held.size(), into.size());
      std::ranges::copy(held.first(count), into.begin());
      offset += static_cast<int64_t>(count);
      into = into.subspan(count);
    }
    if (into.empty()) return;
    const int64_t end =
        std::min(file.size_bytes(), offset + std::min(covered_bytes_, kRequestBytes / 2));
    block_begin_ = offset;
    block_ = {};
    if (end <= last_end_ || covered_bytes_ == size) return fetch({&file, offset, last_end_}, into);
    const Bytes block = buffer_.take(end - offset);
    fetch({&file, offset, end}, block);
    block_ = block;
    std::ranges::copy(block_.first(into.size()), into.begin());
  }

 private:
  Buffer buffer_;
  Bytes block_;
  int64_t block_begin_ = 0;
  int64_t last_end_ = 0;
  int64_t covered_bytes_ = 0;
};

class InputFile final : public Source {
 public:
  explicit InputFile(Location path)
      : path_(std::move(path)),
        stamp_(stamp_of(path_)),
        is_remote_(path_.store().abilities().is_remote) {}
  ~InputFile() override { path_.context().open_files().forget(this); }

  std::unique_ptr<Reader> open() const override {
    const auto file = std::static_pointer_cast<const InputFile>(shared_from_this());
    return make_reader([file, opened = OpenFiles::Handle(), remote = SequentialReader()](
                           int64_t offset, Bytes into) mutable {
      const int64_t copied = file->copy_from_read_aheads(offset, into);
      if (copied == std::ssize(into)) return;
      if (file->is_remote()) return remote.read(*file, offset + copied, into.subspan(copied));
      if (!opened) opened = file->handle();
      if (file->should_read_direct(*opened, std::ssize(into)))
        return opened->read_direct(offset + copied, into.subspan(copied));
      opened->read(offset + copied, into.subspan(copied));
    });
  }
  bool is_remote() const override { return is_remote_; }
  std::string name() const override { return path_.string(); }
  int64_t size_bytes() const override { return stamp_.size_bytes; }
  FilePosition file_position() const override { return {this, 0}; }
  void require_unchanged() const override {
    reshard::require_unchanged(path_, stamp_, stamp_of(path_));
  }

  void add(int64_t offset, const ReadAhead& read_ahead) const {
    const std::scoped_lock lock(mutex_);
    read_aheads_.emplace(offset, &read_ahead);
  }

  void remove(int64_t offset, const ReadAhead& read_ahead) const {
    const std::scoped_lock lock(mutex_);
    read_aheads_.erase({offset, &read_ahead});
  }

  OpenFiles::Handle handle() const {
    OpenFiles& open_files = path_.context().open_files();
    if (OpenFiles::Handle file = open_files.find(this)) return file;
    OpenFiles::Handle file = open_handle(path_, Store::Mode::kRead);
    const FileStatus now = file->status();
    reshard::require_unchanged(path_, stamp_, {now.size_bytes, now.version});
    open_files.add(this, file);
    return file;
  }

 private:
  bool should_read_direct(const Store::File& opened, int64_t size_bytes) const {
    if (!path_.context().reads_direct()) return false;
    // This is asked once for the whole file. A read from the cache makes the kernel fetch what
    // follows it, so every later range would seem to be cached already.
    std::call_once(cache_is_examined_, [&] { is_cold_ = opened.is_known_to_be_cold(); });
    // A job that goes over a file many times needs the page cache after all.
    return is_cold_ && (direct_bytes_ += size_bytes) <= stamp_.size_bytes + (stamp_.size_bytes / 4);
  }

  /// Fills the front of `into` as far as it is in memory, and returns the number of bytes.
  int64_t copy_from_read_aheads(int64_t offset, Bytes into) const {
    const std::shared_lock lock(mutex_);
    int64_t done = 0;
    for (auto one = read_aheads_.lower_bound({offset - kRequestBytes, nullptr});
         done < std::ssize(into) && one != read_aheads_.end() && one->first <= offset + done; ++one)
      done += one->second->copy(offset + done, into.subspan(done));
    return done;
  }

  Location path_;
  FileStamp stamp_;
  bool is_remote_;
  mutable std::once_flag cache_is_examined_;
  mutable bool is_cold_ = false;
  mutable std::atomic<int64_t> direct_bytes_ = 0;
  mutable std::shared_mutex mutex_;
  /// Each is listed with its offset.
  mutable std::set<std::pair<int64_t, const ReadAhead*>> read_aheads_;
};

bool is_lfs_pointer(const Source& file) {
  constexpr int64_t kLargestPointer = 1024;
  return file.size_bytes() <= kLargestPointer &&
         trimmed(file.read(0, file.size_bytes())).starts_with("version https://git-lfs");
}

}  // namespace

SourcePtr open_file(const Location& path, int64_t max_bytes) {
  SourcePtr file = std::make_shared<InputFile>(path);
  if (is_lfs_pointer(*file)) {
    throw damaged("{}: a Git LFS pointer, not the file itself", path)
        .with_hint("fetch it with `git lfs pull`");
  }
  if (file->size_bytes() > max_bytes) {
    throw unsupported("{}: it has {}, and the limit for such a file is {}", path,
                      human_bytes(file->size_bytes()), human_bytes(max_bytes));
  }
  return file;
}

std::string read_file(const Location& path, int64_t max_bytes) {
  Buffer buffer;
  return std::string(read_file(path, max_bytes, buffer));
}

std::string_view read_file(const Location& path, int64_t max_bytes, Buffer& buffer) {
  const SourcePtr file = open_file(path, max_bytes);
  const Bytes bytes = buffer.take(file->size_bytes());
  file->open()->read(0, bytes);
  return {bytes.data(), bytes.size()};
}

Location path_inside(const Location& folder, std::string_view name, std::string_view named_by) {
  const Path relative(name);
  if (name.empty() || name.find('\0') != std::string_view::npos || relative.is_absolute() ||
      std::find(relative.begin(), relative.end(), "..") != relative.end()) {
    throw damaged("{}: it names the file '{}', which is outside its folder", named_by, name);
  }
  return folder / relative;
}

void require_files(std::span<const Location> files, std::string_view needed_by) {
  if (files.empty()) return;
  std::vector<std::string> missing;
  // Whoever opens a file that cannot be seen will say why.
  Prefetcher<bool> presences(files[0].context(), files.size(), [files](size_t i) {
    const FileStatus status = status_of(files[i]);
    return status.kind != FileStatus::Kind::kMissing ||
           (status.problem && status.problem != std::errc::not_a_directory);
  });
  for (const Location& file : files) {
    if (presences.next()) continue;
    missing.push_back(file.string() + (is_present(file) ? " (a broken link)" : ""));
  }
  if (missing.empty()) return;
  throw not_found("{}: {} missing:", needed_by,
                  missing.size() == 1 ? "a file is" : formatted("{} files are", missing.size()))
      .with_details(missing)
      .with_hint(message(
          "a run on several machines may have left files on each of them; {} adds another folder",
          option::kWith));
}

void require_unchanged(const Location& file, const FileStamp& before, const FileStamp& now) {
  if (now == before) return;
  throw damaged("{}: it changed while being read", file)
      .with_hint("wait until the save or the copy has finished");
}

std::vector<FileStamp> stamps_of(std::span<const Location> files) {
  if (files.empty()) return {};
  Prefetcher<FileStamp> found(files[0].context(), files.size(), [files](size_t i) {
    const FileStatus status = status_of(files[i]);
    return status.kind == FileStatus::Kind::kFile ? FileStamp{status.size_bytes, status.version}
                                                  : FileStamp();
  });
  std::vector<FileStamp> stamps(files.size());
  for (FileStamp& stamp : stamps) stamp = found.next();
  return stamps;
}

void InputWatch::add(std::span<const Location> files) {
  std::ranges::copy(stamps_of(files), std::back_inserter(stamps_));
  files_.insert(files_.end(), files.begin(), files.end());
  if (!files.empty()) files[0].context().open_files().close_all();
}

void InputWatch::require_unchanged() const {
  if (!files_.empty()) files_[0].context().refresh_stores();
  const std::vector<FileStamp> now = stamps_of(files_);
  for (size_t i = 0; i < files_.size(); ++i)
    reshard::require_unchanged(files_[i], stamps_[i], now[i]);
}

void fetch(const Extent& extent, Bytes into) {
  dynamic_cast<const InputFile&>(*extent.file).handle()->read(extent.begin, into);
}

ReadAhead::ReadAhead(const Extent& extent, Bytes memory) : offset_(extent.begin) {
  const auto* file = dynamic_cast<const InputFile*>(extent.file);
  const int64_t end = std::min(extent.end, extent.file->size_bytes());
  if (file == nullptr || extent.begin >= end) return;
  memory_ = memory.first(end - extent.begin);
  file->open()->read(extent.begin, memory_);
  file->add(offset_, *this);
  file_ = file;
}

ReadAhead::ReadAhead(const Extent& extent, Bytes memory, std::shared_future<void> filled)
    : file_(extent.file), offset_(extent.begin), memory_(memory), filled_(std::move(filled)) {
  dynamic_cast<const InputFile&>(*file_).add(offset_, *this);
}

ReadAhead::~ReadAhead() {
  if (file_ != nullptr) static_cast<const InputFile*>(file_)->remove(offset_, *this);
}

int64_t ReadAhead::copy(int64_t offset, Bytes into) const {
  const int64_t count = std::min(std::ssize(into), offset_ + std::ssize(memory_) - offset);
  if (offset < offset_ || count <= 0) return 0;
  // Each thread needs a copy of its own to wait on.
  if (filled_.valid()) std::shared_future(filled_).get();
  std::ranges::copy(memory_.subspan(offset - offset_, count), into.begin());
  return count;
}

}  // namespace reshard
