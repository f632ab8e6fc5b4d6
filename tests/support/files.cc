#include "support/files.h"

namespace reshard {

ScratchFolder::ScratchFolder(JobSettings settings, Store::Abilities abilities) {
  settings.stores["mem"] = std::make_shared<MemoryStore>(abilities);
  path_ = make_context(std::move(settings))->locate("mem://scratch");
  make_folder(path_);
}

ExecutionReport ScratchFolder::execute(const Plan& plan, const ExecutionOptions& options) const {
  const auto place = [this](const Output& output) { return path_ / output.name; };
  return reshard::execute(plan, place, options, context());
}

void put_file(const Location& path, std::string_view bytes) {
  static_cast<MemoryStore&>(path.store()).put(path.path(), bytes);
}

std::string contents_of(const Location& path) {
  std::string bytes(stamp_of(path).size_bytes, '\0');
  open_handle(path, Store::Mode::kRead)->read(0, bytes);
  return bytes;
}

Files files_in(const Location& folder) {
  Files files;
  for (const std::string& name : files_below(folder)) files[name] = contents_of(folder / name);
  return files;
}

std::string written(const Layout& layout, const WriteSettings& settings, ExecutionReport* report) {
  const ScratchFolder folder({settings.threads, settings.checksums, settings.first_replica},
                             settings.abilities);
  const ExecutionReport result =
      folder.execute({{Output::of("file", layout)}},
                     {.read_back = settings.read_back, .window_bytes = settings.window_bytes});
  if (report != nullptr) *report = result;
  return contents_of(folder / "file");
}

std::string written(const Tensor& tensor, const WriteSettings& settings, ExecutionReport* report) {
  Layout layout;
  layout.append(tensor, "weight");
  return written(layout, settings, report);
}

}  // namespace reshard
