#include "storage/overlay_store.h"

namespace reshard {

OverlayStore::OverlayStore(Location folder, bool is_remote)
    : folder_(std::move(folder)),
      spellings_{folder_.path().lexically_normal(),
                 reshard::absolute(folder_).path().lexically_normal(), canonical(folder_).path()},
      abilities_(folder_.store().abilities()) {
  abilities_.is_remote = abilities_.is_remote || is_remote;
}

std::optional<Path> OverlayStore::relative(const std::string& path) const {
  for (const Path& folder : spellings_) {
    const Path inner = (Path(path) / "").lexically_normal().lexically_relative(folder);
    if (inner.empty() || *inner.begin() == "..") continue;
    const Path name = inner.has_filename() ? inner : inner.parent_path();
    return name == "." ? Path() : name;
  }
  return std::nullopt;
}

FileStatus OverlayStore::status(const std::string& path, bool follows_links) {
  const std::optional<Path> inner = relative(path);
  return inner ? status_within(*inner, follows_links) : folder_.store().status(path, follows_links);
}

std::vector<std::string> OverlayStore::list(const std::string& folder) {
  const std::optional<Path> inner = relative(folder);
  return inner ? list_within(*inner) : folder_.store().list(folder);
}

std::unique_ptr<Store::File> OverlayStore::open(const std::string& path, Mode mode,
                                                uint32_t permissions) {
  if (mode != Mode::kRead) throw std::logic_error("an input is never written");
  const std::optional<Path> inner = relative(path);
  return inner ? open_within(*inner) : folder_.store().open(path, mode, permissions);
}

void OverlayStore::remove(const std::string& /*path*/) {
  throw std::logic_error("an input is never removed");
}

std::string OverlayStore::absolute(const std::string& path, bool follows_links) {
  return folder_.store().absolute(path, follows_links);
}

}  // namespace reshard
