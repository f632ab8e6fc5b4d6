// Writes torch.save files that load with weights_only=True and mmap=True, from torch 2.0 on.
#pragma once

#include <unordered_map>

#include "core/plan.h"
#include "core/state_dict.h"

namespace reshard {

/// Builds one file's tree. Values from other files may be part of it, with their tensors.
class TorchSaver {
 public:
  Arena& arena() { return arena_; }

  /// Makes the value for `tensor` in the tree, which `label` names in messages. Copies of one
  /// Tensor share a storage, which ties them.
  Value value_of(const Tensor& tensor, std::string_view label = "");

  /// The tree that `leaves` were flattened from, without the first `skipped_keys` levels.
  Value tree_of(std::span<const Leaf> leaves, size_t skipped_keys = 0);

  void append_to(Layout& layout, Value root);
  Layout lay_out(Value root);

  /// A class or a function, which the pickle names only once. `name` must outlive this object.
  Value global(std::string_view module_name, std::string_view name);

 private:
  Arena arena_;
  std::unordered_map<const void*, Value> storages_;
  std::unordered_map<const Storage*, std::string> labels_;
  std::unordered_map<std::string_view, Value> globals_;
};

/// Appends a torch.save zip for a pickle that refers to `storages` by the keys "0", "1" and so on.
void append_torch_archive(Layout& layout, std::string_view pickled,
                          std::span<const NamedTensor> storages);

/// Lays out a torch.save file that holds a flat dict of tensors.
Layout lay_out_torch_save(std::span<const NamedTensor> tensors);

}  // namespace reshard
