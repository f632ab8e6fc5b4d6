#include <algorithm>

#include "bindings.h"
#include "containers/dcp/write.h"
#include "containers/torch/save.h"
#include "engine/read/gather.h"
#include "jobs/lazy_checkpoint.h"
#include "state/adam.h"
#include "state/names.h"
#include "state/training_tree.h"
#include "transforms/common_form.h"
#include "transforms/respell.h"

namespace reshard::python {
namespace {

/// Anything that reads must run so, since a remote store needs the GIL on other threads.
template <typename Work>
decltype(auto) without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

/// A leaf that is no tensor.
struct SavedValue {
  ValueLoader load;

  /// The value as the bytes of a torch.save file.
  nb::bytes bytes() const {
    std::string file;
    without_gil([&] {
      const Document value = load();
      const Layout layout = TorchSaver().lay_out(value.root);
      for (const Entry& entry : layout.entries()) file += read_bytes(entry.tensor);
    });
    return nb::bytes(file.data(), file.size());
  }
};

nb::tuple to_tuple(const KeyPath& path) {
  nb::list keys;
  for (const Key& key : path) {
    const bool is_position = key.kind == Key::Kind::kListPosition;
    keys.append(is_position ? nb::object(nb::int_(to_str(key.text))) : to_str(key.text));
  }
  return nb::tuple(keys);
}

nb::list to_list(const StateDict& leaves) {
  nb::list all;
  for (const Leaf& leaf : leaves) {
    const Tensor* tensor = leaf.tensor();
    all.append(nb::make_tuple(to_tuple(leaf.path),
                              tensor != nullptr
                                  ? nb::cast(*tensor)
                                  : nb::cast(SavedValue{std::get<ValueLoader>(leaf.content)})));
  }
  return all;
}

nb::dict tensors(LazyCheckpoint& self, std::string_view part) {
  const auto* found = without_gil([&] {
    return &self.tensors(
        *std::ranges::find(kAllParts, part, [](Part one) { return name_of(one); }));
  });
  nb::dict by_name;
  for (const auto& [name, tensor] : found->in_order) by_name[to_str(name)] = tensor;
  return by_name;
}

nb::dict masters_by_name(const Checkpoint& checkpoint) {
  nb::dict masters;
  for (const Parameter& parameter : checkpoint.parameters) {
    if (parameter.weight && parameter.master) masters[to_str(parameter.name)] = *parameter.master;
  }
  return masters;
}

nb::tuple spelled_trees(const Checkpoint& checkpoint) {
  const auto [model, optimizer] = without_gil([&] {
    return std::pair(model_tree(checkpoint, {}),
                     checkpoint.optimizer ? optimizer_tree(checkpoint, {}) : StateDict());
  });
  return nb::make_tuple(to_list(model), masters_by_name(checkpoint), to_list(optimizer));
}

nb::dict trees(const LazyCheckpoint& self, bool with_optimizer) {
  const Checkpoint checkpoint = without_gil([&] {
    Checkpoint whole = self.whole(with_optimizer);
    if (whole.origin.format.framework == Framework::kDeepSpeed)
      reading(whole.origin.path, [&] { count_steps_as_torch(whole); });
    return whole;
  });
  const TreeKeys keys = TreeKeys::of(checkpoint);
  nb::dict parts;
  parts["model_key"] = to_tuple(keys.weights);
  parts["optimizer_key"] = to_tuple(keys.optimizer);
  nb::list spellings;
  spellings.append(spelled_trees(checkpoint));
  if (const std::optional<Checkpoint> live =
          without_gil([&] { return with_live_names(checkpoint); }))
    spellings.append(spelled_trees(*live));
  parts["spellings"] = spellings;
  parts["others"] =
      to_list(without_gil([&] { return with_plain_containers_whole(other_state(checkpoint)); }));
  return parts;
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  module.def("without_wrappers", without_wrappers);
  nb::class_<SavedValue>(module, "SavedValue").def("bytes", &SavedValue::bytes);
  nb::class_<LazyCheckpoint>(module, "Checkpoint")
      .def(
          "__init__",
          [](LazyCheckpoint* self, const Path& path, const Request& request) {
            new (self) LazyCheckpoint(locate_for_call(path), request.get<SourceOptions>());
          },
          WithoutGil())
      .def_prop_ro("path",
                   [](const LazyCheckpoint& self) { return to_str(self.origin().path.string()); })
      .def_prop_ro("format", [](const LazyCheckpoint& self) { return self.origin().format.name; })
      .def_prop_ro("warnings",
                   [](const LazyCheckpoint& self) {
                     return warning_texts(self.whole(false).notes.all(), frontend().speller);
                   })
      .def("tensors", tensors)
      .def("trees", trees);
}

}  // namespace reshard::python
