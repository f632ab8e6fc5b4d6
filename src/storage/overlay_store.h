// A store that shows other files in one folder, and is like the store beneath it everywhere else.
#pragma once

#include "storage/files.h"

namespace reshard {

/// It only reads. A subclass answers for the paths in the folder, which it gets relative to that.
class OverlayStore : public Store {
 public:
  OverlayStore(Location folder, bool is_remote);

  Abilities abilities() const final { return abilities_; }
  FileStatus status(const std::string& path, bool follows_links) final;
  std::vector<std::string> list(const std::string& folder) final;
  std::unique_ptr<File> open(const std::string& path, Mode mode, uint32_t permissions) final;
  void remove(const std::string& path) final;
  std::string absolute(const std::string& path, bool follows_links) final;

 protected:
  /// `inner` is empty for the folder itself.
  virtual FileStatus status_within(const Path& inner, bool follows_links) = 0;
  virtual std::vector<std::string> list_within(const Path& inner) = 0;
  virtual FileHandle open_within(const Path& inner) = 0;

 private:
  std::optional<Path> relative(const std::string& path) const;

  Location folder_;
  /// The folder as it was given, as an absolute path, and with its links resolved.
  std::array<Path, 3> spellings_;
  Abilities abilities_;
};

/// `folder / inner`, or `folder` itself if `inner` is empty.
inline Location path_within(const Location& folder, const Path& inner) {
  return inner.empty() ? folder : folder / inner;
}

}  // namespace reshard
