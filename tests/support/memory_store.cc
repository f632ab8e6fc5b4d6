#include "support/memory_store.h"

#include <atomic>

#include "storage/files.h"

namespace reshard {
namespace {

std::string key_of(const Path& path) { return (path / "").lexically_normal().parent_path(); }

void require(bool condition, const std::string& path, std::errc otherwise) {
  if (!condition) throw cannot(path, "use it", make_error_code(otherwise));
}

}  // namespace

class MemoryStore::OpenFile final : public File {
 public:
  OpenFile(MemoryStore& store, std::string key, std::shared_ptr<Node> node)
      : store_(store), key_(std::move(key)), node_(std::move(node)) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() override {
    const std::scoped_lock lock(store_.mutex_);
    node_->locks -= own_locks_;
  }

  FileStatus status() const override {
    const std::scoped_lock lock(store_.mutex_);
    return node_->status();
  }

  void read(int64_t offset, std::span<char> into) const override {
    store_.begin("read", key_);
    was_read_ = true;
    const std::scoped_lock lock(store_.mutex_);
    if (offset + into.size() > node_->bytes.size()) throw damaged("{}: it shrank", key_);
    node_->bytes.copy(into.data(), into.size(), offset);
  }

  /// As with the kernel's readahead, one read makes the whole file seem cached.
  bool is_known_to_be_cold() const override { return !was_read_; }

  void read_direct(int64_t offset, std::span<char> into) const override {
    store_.begin("read_direct", key_);
    read(offset, into);
  }

  void write(int64_t offset, std::string_view bytes) override {
    store_.begin("write", key_);
    const std::scoped_lock lock(store_.mutex_);
    require(store_.abilities_.writes_anywhere || offset == std::ssize(node_->bytes), key_,
            std::errc::invalid_seek);
    node_->bytes.resize(std::max(node_->bytes.size(), offset + bytes.size()));
    node_->bytes.replace(offset, bytes.size(), bytes);
    ++node_->version;
  }

  void allocate(int64_t size_bytes) override {
    const std::scoped_lock lock(store_.mutex_);
    if (store_.abilities_.writes_anywhere) node_->bytes.resize(size_bytes);
  }

  /// An object appears in a bucket only once it is whole.
  void close() override {
    store_.begin("close", key_);
    const std::scoped_lock lock(store_.mutex_);
    if (!store_.abilities_.writes_anywhere) store_.nodes_[key_] = node_;
  }

  Lock try_lock(bool is_shared) override {
    const std::scoped_lock lock(store_.mutex_);
    if (is_shared ? node_->locks < 0 : node_->locks != 0) return Lock::kBusy;
    own_locks_ = is_shared ? 1 : -1;
    node_->locks += own_locks_;
    return Lock::kTaken;
  }

 private:
  MemoryStore& store_;
  std::string key_;
  std::shared_ptr<Node> node_;
  mutable std::atomic<bool> was_read_ = false;
  int own_locks_ = 0;
};

FileStatus MemoryStore::Node::status() const {
  return {is_folder ? FileStatus::Kind::kFolder : FileStatus::Kind::kFile, std::ssize(bytes),
          version};
}

std::string MemoryStore::begin(std::string_view call, const std::string& path) const {
  if (before_call) before_call(call, key_of(path));
  return key_of(path);
}

std::shared_ptr<MemoryStore::Node> MemoryStore::find(const std::string& key) const {
  return nodes_.contains(key) ? nodes_.at(key) : nullptr;
}

std::vector<std::string> MemoryStore::keys_below(const std::string& folder) const {
  const std::string prefix = Path(folder) / "";
  std::vector<std::string> keys;
  for (auto node = nodes_.upper_bound(prefix);
       node != nodes_.end() && node->first.starts_with(prefix); ++node)
    keys.push_back(node->first);
  return keys;
}

void MemoryStore::add_folders(const std::string& key) {
  for (Path folder = key; !nodes_.contains(folder); folder = folder.parent_path())
    nodes_[folder] = std::make_shared<Node>(Node{.is_folder = true});
}

void MemoryStore::put(const std::string& path, std::string_view bytes) {
  const std::scoped_lock lock(mutex_);
  add_folders(Path(key_of(path)).parent_path());
  Node& node = *nodes_.try_emplace(key_of(path), std::make_shared<Node>()).first->second;
  node.bytes = bytes;
  ++node.version;
}

std::map<std::string, std::string> MemoryStore::files() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, std::string> all;
  for (const auto& [key, node] : nodes_) {
    if (!node->is_folder) all[key] = node->bytes;
  }
  return all;
}

FileStatus MemoryStore::status(const std::string& path, bool /*follows_links*/) {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Node> node = find(key_of(path));
  return node ? node->status() : FileStatus();
}

std::vector<std::string> MemoryStore::list(const std::string& folder) {
  const std::string key = begin("list", folder);
  const std::scoped_lock lock(mutex_);
  require(nodes_.contains(key), key, std::errc::no_such_file_or_directory);
  std::vector<std::string> names;
  for (const Path inner : keys_below(key)) {
    if (inner.parent_path() == key) names.push_back(inner.filename());
  }
  return names;
}

std::unique_ptr<Store::File> MemoryStore::open(const std::string& path, Mode mode,
                                               uint32_t /*permissions*/) {
  const std::string key = begin("open", path);
  const std::scoped_lock lock(mutex_);
  require(abilities_.writes_anywhere || mode == Mode::kRead || mode == Mode::kCreate, key,
          std::errc::not_supported);
  std::shared_ptr<Node> node = find(key);
  require(!node || mode != Mode::kCreate, key, std::errc::file_exists);
  if (!node) {
    require(
        (mode == Mode::kCreate || mode == Mode::kLock) && nodes_.contains(Path(key).parent_path()),
        key, std::errc::no_such_file_or_directory);
    node = std::make_shared<Node>();
    if (abilities_.writes_anywhere) nodes_[key] = node;
  }
  return std::make_unique<OpenFile>(*this, key, node);
}

void MemoryStore::remove(const std::string& path) {
  const std::string key = begin("remove", path);
  const std::scoped_lock lock(mutex_);
  for (const std::string& inner : keys_below(key)) nodes_.erase(inner);
  nodes_.erase(key);
}

void MemoryStore::rename(const std::string& from, const std::string& to) {
  const std::string key = begin("rename", from);
  const std::scoped_lock lock(mutex_);
  require(abilities_.renames, key, std::errc::not_supported);
  require(nodes_.contains(key) && nodes_.contains(Path(key_of(to)).parent_path()), key,
          std::errc::no_such_file_or_directory);
  require(!nodes_.at(key)->is_folder, key, std::errc::is_a_directory);
  nodes_[key_of(to)] = nodes_.extract(key).mapped();
}

void MemoryStore::make_folder(const std::string& folder) {
  const std::string key = begin("make_folder", folder);
  const std::scoped_lock lock(mutex_);
  add_folders(key);
}

bool MemoryStore::remove_if_empty(const std::string& folder) {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Node> node = find(key_of(folder));
  return node && node->is_folder && keys_below(key_of(folder)).empty() &&
         nodes_.erase(key_of(folder)) > 0;
}

}  // namespace reshard
