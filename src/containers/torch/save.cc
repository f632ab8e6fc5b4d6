#include "containers/torch/save.h"

#include "containers/pickle/pickle.h"
#include "containers/zip/writer.h"

namespace reshard {

Value TorchSaver::global(std::string_view module_name, std::string_view name) {
  const auto [known, is_new] = globals_.try_emplace(name);
  if (is_new) known->second = arena_.global(module_name, name);
  return known->second;
}

Value TorchSaver::value_of(const Tensor& tensor, std::string_view label) {
  const DTypeInfo& info = info_of(tensor.dtype());
  const bool is_untyped = info.storage_class.empty();
  const auto [known, is_new] = storages_.try_emplace(tensor.identity());
  if (is_new) {
    known->second = arena_.storage(info.dtype, is_untyped);
    known->second.storage().elements = tensor;
  }
  if (!label.empty()) labels_.emplace(&known->second.storage(), label);

  std::vector<Value> arguments{known->second,
                               /*offset=*/arena_.integer(0),
                               arena_.integers(tensor.shape(), Value::Kind::kTuple),
                               arena_.integers(dense_strides(tensor.shape()), Value::Kind::kTuple),
                               /*requires_grad=*/Arena::boolean(false),
                               /*hooks=*/arena_.call(global("collections", "OrderedDict"), {})};
  if (is_untyped) arguments.push_back(global("torch", info.torch_name));
  const Value rebuild =
      global("torch._utils", is_untyped ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
  return arena_.object(Object::Made::kByCall, rebuild, arena_.tuple(arguments));
}

Value TorchSaver::tree_of(std::span<const Leaf> leaves, size_t skipped_keys) {
  return unflatten(leaves, skipped_keys, arena_, [&](const Tensor& tensor, const KeyPath& path) {
    return value_of(tensor, dotted(path, skipped_keys));
  });
}

void TorchSaver::append_to(Layout& layout, Value root) {
  std::vector<NamedTensor> records;
  const Value tag = arena_.string("storage");
  const Value device = arena_.string("cpu");
  const std::string pickled = pickle(root, [&](const Storage& storage) {
    if (!storage.elements) throw unsupported("a quantized tensor cannot be written");
    const Tensor& elements = *storage.elements;
    records.push_back({labels_[&storage], elements});
    const Value type = storage.is_untyped ? global("torch.storage", "UntypedStorage")
                                          : global("torch", info_of(storage.dtype).storage_class);
    return arena_.tuple(
        {tag, type, arena_.string(std::to_string(records.size() - 1)), device,
         arena_.integer(storage.is_untyped ? elements.size_bytes() : elements.numel())});
  });

  append_torch_archive(layout, pickled, records);
}

void append_torch_archive(Layout& layout, std::string_view pickled,
                          std::span<const NamedTensor> storages) {
  // There is no .format_version record: it would promise torch's own layout to the byte.
  ZipWriter archive(layout);
  archive.add("archive/data.pkl", pickled);
  archive.add("archive/byteorder", "little");
  for (size_t key = 0; key < storages.size(); ++key) {
    archive.add(formatted("archive/data/{}", key), storages[key].tensor, storages[key].name);
  }
  archive.add("archive/version", "3\n");
  archive.finish();
}

Layout TorchSaver::lay_out(Value root) {
  Layout layout;
  append_to(layout, root);
  return layout;
}

Layout lay_out_torch_save(std::span<const NamedTensor> tensors) {
  TorchSaver saver;
  return saver.lay_out(saver.tree_of(state_dict_of(tensors)));
}

}  // namespace reshard
