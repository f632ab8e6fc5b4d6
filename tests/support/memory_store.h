// A store that keeps its files in memory, and can fail any call.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "reshard/store.h"

namespace reshard {

class MemoryStore : public Store {
 public:
  /// The limits of a bucket, which this store then enforces.
  static constexpr Abilities kBucket{.writes_anywhere = false, .renames = false, .is_remote = true};

  explicit MemoryStore(Abilities abilities = {}) : abilities_(abilities) {}

  /// Called before each call that can fail, such as "write", with its path. It may throw.
  std::function<void(std::string_view call, const std::string& path)> before_call;

  /// Makes or replaces a file, and its folders. A reader that has it open sees the new bytes.
  void put(const std::string& path, std::string_view bytes);
  /// The bytes of every file, by its path.
  std::map<std::string, std::string> files() const;

  Abilities abilities() const override { return abilities_; }
  FileStatus status(const std::string& path, bool follows_links) override;
  std::vector<std::string> list(const std::string& folder) override;
  std::unique_ptr<File> open(const std::string& path, Mode mode, uint32_t permissions) override;
  void remove(const std::string& path) override;
  void rename(const std::string& from, const std::string& to) override;
  void make_folder(const std::string& folder) override;
  bool remove_if_empty(const std::string& folder) override;

 private:
  class OpenFile;

  struct Node {
    bool is_folder = false;
    std::string bytes;
    int64_t version = 0;
    /// The number of shared locks, or -1 for one that is not shared.
    int locks = 0;

    FileStatus status() const;
  };

  /// Tells `before_call`, and gives the one spelling of the path that is used as a key.
  std::string begin(std::string_view call, const std::string& path) const;
  std::shared_ptr<Node> find(const std::string& key) const;
  std::vector<std::string> keys_below(const std::string& folder) const;
  void add_folders(const std::string& key);

  Abilities abilities_;
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Node>> nodes_;
};

}  // namespace reshard
