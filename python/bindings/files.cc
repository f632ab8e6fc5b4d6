#include "bindings.h"
#include "containers/dcp/write.h"
#include "containers/torch/save.h"
#include "engine/read/gather.h"
#include "storage/local_store.h"

namespace reshard::python {
namespace {

/// Replaces the file, in one step, once it is whole.
void write_file(const Location& path, Layout layout, bool sync) {
  if (is_folder(path)) throw already_exists("{}: a folder is in the way", path);
  const Plan plan{{Output::of(path.filename(), std::move(layout))}};
  if (!path.store().abilities().renames) {
    execute(plan, [&](const Output& /*output*/) { return path; }, {}, path.context());
    return;
  }
  Staging staging(parent_of(path));
  execute(
      plan, [&](const Output& output) { return staging.path_for(output); }, {.sync = sync},
      path.context());
  staging.seal(plan.outputs);
  staging.commit([&] { return std::vector{plan.outputs[0].name}; }, sync);
}

/// An item is a tensor, or the bytes of a torch.save that is already made. Gives where each ends.
Dims write_distcp(const Path& path, const std::vector<std::pair<Tensor, bool>>& items, bool sync,
                  int threads) {
  Layout layout;
  Dims ends;
  for (const auto& [tensor, is_saved] : items) {
    if (is_saved) {
      layout.append(tensor, "");
    } else {
      append_dcp_item(layout, tensor, "");
    }
    ends.push_back(layout.size_bytes());
  }
  write_file(locate_for_call(path, threads), std::move(layout), sync);
  return ends;
}

void write_torch_file(const Path& path, const Tensor& pickled, const std::vector<Tensor>& storages,
                      bool sync) {
  std::vector<NamedTensor> records;
  records.reserve(storages.size());
  for (const Tensor& storage : storages) records.push_back({"", storage});
  Layout layout;
  append_torch_archive(layout, read_bytes(pickled), records);
  write_file(locate_for_call(path), std::move(layout), sync);
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("refuse_url", [](const Path& path) { make_context()->locate(path); });
  module.def("scheme_of", [](const Path& path) { return scheme_of(path.native()); });
  module.def("write_distcp", write_distcp, WithoutGil());
  module.def("write_torch_file", write_torch_file, WithoutGil());
}

}  // namespace reshard::python
