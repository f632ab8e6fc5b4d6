#include "formats/format.h"

#include <algorithm>

#include "core/text.h"
#include "engine/os.h"

namespace reshard {

Folder Folder::list(fs::path path) {
  std::vector<std::string> names = list_folder(path);
  std::erase_if(names, [](std::string_view name) {
    return (name.starts_with('.') && name != ".metadata") || name.starts_with('#') ||
           name.ends_with('~') || is_one_of(name, {"__MACOSX", "__pycache__", "Thumbs.db"});
  });
  return {std::move(path), std::move(names)};
}

bool Folder::has(std::string_view name) const {
  return std::ranges::binary_search(names, name, natural_less);
}

}  // namespace reshard
