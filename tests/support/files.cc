#include "support/files.h"

#include <cstdlib>
#include <fstream>

namespace reshard {

ScratchFolder::ScratchFolder() {
  std::string pattern = fs::temp_directory_path() / "reshard-test-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

Placer ScratchFolder::placer() const {
  return [this](const Output& output) { return path_ / output.name; };
}

void put_file(const fs::path& path, std::string_view bytes) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string contents_of(const fs::path& path) {
  std::string bytes(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

Files files_in(const fs::path& folder) {
  Files files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file())
      files[entry.path().lexically_relative(folder)] = contents_of(entry);
  }
  return files;
}

std::string written(const Layout& layout, const ExecutionOptions& options,
                    ExecutionReport* report) {
  const ScratchFolder folder;
  const ExecutionReport result = execute({{Output::of("file", layout)}}, folder.placer(), options);
  if (report != nullptr) *report = result;
  return contents_of(folder / "file");
}

std::string written(const Tensor& tensor, const ExecutionOptions& options,
                    ExecutionReport* report) {
  Layout layout;
  layout.append(tensor, "weight");
  return written(layout, options, report);
}

}  // namespace reshard
