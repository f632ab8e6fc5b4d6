#include "storage/input_file.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_map>

#include "base/prefetcher.h"
#include "base/text.h"

namespace reshard {
namespace {

using OpenFile = std::shared_ptr<const Descriptor>;

/// The inputs that were used last, still open.
class OpenFiles {
 public:
  static OpenFiles& instance() {
    // Never destroyed: a file may outlive the statics when Python exits.
    static auto* const files = new OpenFiles;
    return *files;
  }

  OpenFile find(const void* file) {
    const std::scoped_lock lock(mutex_);
    const auto found = places_.find(file);
    if (found == places_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  void add(const void* file, OpenFile open_descriptor) {
    const std::scoped_lock lock(mutex_);
    if (places_.contains(file)) return;
    places_[file] = recent_.emplace(recent_.begin(), file, std::move(open_descriptor));
    if (std::ssize(recent_) > capacity_) {
      places_.erase(recent_.back().first);
      recent_.pop_back();
    }
  }

  void forget(const void* file) {
    const std::scoped_lock lock(mutex_);
    if (const auto place = places_.extract(file)) recent_.erase(place.mapped());
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    places_.clear();
    recent_.clear();
  }

 private:
  using List = std::list<std::pair<const void*, OpenFile>>;

  const int64_t capacity_ = std::min<int64_t>(open_file_limit() / 4, 4096);
  std::mutex mutex_;
  List recent_;
  std::unordered_map<const void*, List::iterator> places_;
};

thread_local const ReadAhead* current_read_ahead = nullptr;

class InputFile final : public Source {
 public:
  explicit InputFile(fs::path path) : path_(std::move(path)), stamp_(stamp_of(path_)) {}
  ~InputFile() override { OpenFiles::instance().forget(this); }

  std::unique_ptr<Reader> open() const override {
    return std::make_unique<FileReader>(
        std::static_pointer_cast<const InputFile>(shared_from_this()));
  }
  std::string name() const override { return path_.string(); }
  int64_t size_bytes() const override { return stamp_.size_bytes; }
  FilePosition file_position() const override { return {this, 0}; }
  void require_unchanged() const override {
    reshard::require_unchanged(path_, stamp_, stamp_of(path_));
  }

 private:
  class FileReader final : public Reader {
   public:
    explicit FileReader(std::shared_ptr<const InputFile> file) : file_(std::move(file)) {}
    void read(int64_t offset, Bytes into) override {
      if (current_read_ahead != nullptr && current_read_ahead->copy(*file_, offset, into)) return;
      if (!open_) open_ = file_->open_descriptor();
      open_->read(offset, into);
    }

   private:
    std::shared_ptr<const InputFile> file_;
    OpenFile open_;
  };

  OpenFile open_descriptor() const {
    OpenFile open_descriptor = OpenFiles::instance().find(this);
    if (open_descriptor) return open_descriptor;
    open_descriptor = std::make_shared<Descriptor>(path_, Descriptor::Mode::kRead);
    reshard::require_unchanged(path_, stamp_, open_descriptor->stamp());
    OpenFiles::instance().add(this, open_descriptor);
    return open_descriptor;
  }

  fs::path path_;
  FileStamp stamp_;
};

bool is_lfs_pointer(const Source& file) {
  constexpr int64_t kLargestPointer = 1024;
  return file.size_bytes() <= kLargestPointer &&
         trimmed(file.read(0, file.size_bytes())).starts_with("version https://git-lfs");
}

}  // namespace

SourcePtr open_file(const fs::path& path) {
  SourcePtr file = std::make_shared<InputFile>(path);
  if (is_lfs_pointer(*file)) {
    throw damaged("{}: a Git LFS pointer, not the file itself", path.string())
        .with_hint("fetch it with `git lfs pull`");
  }
  return file;
}

std::string read_file(const fs::path& path, int64_t max_bytes) {
  Buffer buffer;
  return std::string(read_file(path, max_bytes, buffer));
}

std::string_view read_file(const fs::path& path, int64_t max_bytes, Buffer& buffer) {
  const SourcePtr file = open_file(path);
  if (file->size_bytes() > max_bytes) {
    throw unsupported("{}: it has {}, and the limit for such a file is {}", path.string(),
                      human_bytes(file->size_bytes()), human_bytes(max_bytes));
  }
  const Bytes bytes = buffer.take(file->size_bytes());
  file->open()->read(0, bytes);
  return {bytes.data(), bytes.size()};
}

std::string read_text_file(const fs::path& path, int64_t max_bytes) {
  const std::string bytes = read_file(path, max_bytes);
  return from_utf16(bytes).value_or(bytes);
}

fs::path path_inside(const fs::path& folder, std::string_view name, std::string_view named_by) {
  const fs::path relative(name);
  if (name.empty() || name.find('\0') != std::string_view::npos || relative.is_absolute() ||
      std::find(relative.begin(), relative.end(), "..") != relative.end()) {
    throw damaged("{}: it names the file '{}', which is outside its folder", named_by, name);
  }
  return folder / relative;
}

void require_files(std::span<const fs::path> files, std::string_view needed_by) {
  std::vector<std::string> missing;
  Prefetcher<bool> presences(files.size(), [files](size_t i) {
    std::error_code code;
    return fs::exists(files[i], code) || code;
  });
  for (const fs::path& file : files) {
    if (presences.next()) continue;
    missing.push_back(file.string() + (is_present(file) ? " (a broken link)" : ""));
  }
  if (missing.empty()) return;
  throw not_found("{}: {} missing:", needed_by,
                  missing.size() == 1 ? "a file is" : formatted("{} files are", missing.size()))
      .with_details(std::move(missing))
      .with_hint("a run on several machines may have left files on each of them");
}

void require_unchanged(const fs::path& file, const FileStamp& before, const FileStamp& now) {
  if (now == before) return;
  throw damaged("{}: it changed while being read", file.string())
      .with_hint("wait until the save or the copy has finished");
}

std::vector<FileStamp> stamps_of(std::span<const fs::path> files) {
  Prefetcher<FileStamp> found(files.size(), [files](size_t i) {
    return is_file(files[i]) ? stamp_of(files[i]) : FileStamp();
  });
  std::vector<FileStamp> stamps(files.size());
  for (FileStamp& stamp : stamps) stamp = found.next();
  return stamps;
}

void InputWatch::add(std::span<const fs::path> files) {
  std::ranges::copy(stamps_of(files), std::back_inserter(stamps_));
  files_.insert(files_.end(), files.begin(), files.end());
  close_idle_files();
}

void InputWatch::require_unchanged() const {
  const std::vector<FileStamp> now = stamps_of(files_);
  for (size_t i = 0; i < files_.size(); ++i)
    reshard::require_unchanged(files_[i], stamps_[i], now[i]);
}

ReadAhead::ReadAhead(const Extent& extent, Bytes memory) : outer_(current_read_ahead) {
  const int64_t end = std::min(extent.end, extent.file->size_bytes());
  if (dynamic_cast<const InputFile*>(extent.file) != nullptr && extent.begin < end) {
    extent_ = {extent.file, extent.begin, end};
    memory_ = memory.first(end - extent.begin);
    extent.file->open()->read(extent.begin, memory_);
  }
  current_read_ahead = this;
}

ReadAhead::~ReadAhead() { current_read_ahead = outer_; }

bool ReadAhead::copy(const Source& file, int64_t offset, Bytes into) const {
  if (&file != extent_.file || offset < extent_.begin || std::ssize(into) > extent_.end - offset)
    return false;
  std::ranges::copy(memory_.subspan(offset - extent_.begin, into.size()), into.begin());
  return true;
}

void close_idle_files() { OpenFiles::instance().clear(); }

}  // namespace reshard
