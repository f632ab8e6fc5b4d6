#include "containers/torch/file.h"

#include "containers/torch/load.h"
#include "containers/torch/tree.h"
#include "storage/input_file.h"

namespace reshard {

TorchFile::TorchFile(const Location& path, Root expected)
    : path_(path), name_(path.string()), document_(load_torch(open_file(path))), rebuilder_(name_) {
  if (expected == Root::kDict && !root().is_mapping())
    throw damaged("{}: it holds {}, not a dict", name_, root().describe());
}

Tensor TorchFile::tensor(Value value, std::string_view label) {
  if (!is_tensor_call(value)) throw Malformed("'{}' is {}, not a tensor", label, value.describe());
  return rebuilder_.rebuild(value, label);
}

StateDict TorchFile::leaves_in(Value tree) {
  StateDict leaves;
  for (const auto& [path, value] : flatten_tree(tree))
    leaves.push_back(is_tensor_call(value) ? Leaf{path, tensor(value, dotted(path))}
                                           : Leaf::of_value(path, keep(value)));
  return leaves;
}

std::vector<NamedTensor> TorchFile::tensors_in(Value tree) {
  std::vector<NamedTensor> tensors;
  for (const TreeLeaf& leaf : flatten_tree(tree)) {
    const std::string label = dotted(leaf.path);
    if (is_tensor_call(leaf.value)) tensors.push_back({label, tensor(leaf.value, label)});
  }
  return tensors;
}

StateDict TorchFile::entries_except(const std::function<bool(std::string_view)>& is_taken) const {
  StateDict entries;
  for (const auto& [key, value] : root().pairs()) {
    if (key.is(Value::Kind::kString) && !is_taken(key.text()))
      entries.push_back(Leaf::of_value({{std::string(key.text())}}, keep(value)));
  }
  return entries;
}

Prefetcher<TorchFile> open_torch_files(const Context& context, std::vector<Location> paths) {
  const size_t count = paths.size();
  return {context, count, [paths = std::move(paths)](size_t i) { return TorchFile(paths[i]); }};
}

void require_same_number(std::initializer_list<std::string_view> key, const TorchFile& file,
                         const TorchFile& first) {
  const auto number_in = [&](Value value) {
    for (const std::string_view part : key) value = value.get(part);
    return value.is(Value::Kind::kInteger) ? std::to_string(value.integer()) : "none";
  };
  if (number_in(file.root()) == number_in(first.root())) return;
  throw damaged("{}: its {} is {}, but that of {} is {}", file.name(), *std::rbegin(key),
                number_in(file.root()), first.name(), number_in(first.root()))
      .with_cause(Cause::kMixedSaves);
}

}  // namespace reshard
