// One torch.save file, for readers that know its tree.
#pragma once

#include "base/prefetcher.h"
#include "containers/torch/rebuild.h"
#include "core/state_dict.h"

namespace reshard {

class TorchFile {
 public:
  enum class Root : uint8_t { kDict, kAny };

  explicit TorchFile(const Location& path, Root expected = Root::kDict);

  const Location& path() const { return path_; }
  const std::string& name() const { return name_; }
  Value root() const { return document_.root; }
  /// Wraps a value of this file so that it may outlive this object. Its tensors can be saved again.
  Document keep(Value value) const { return {document_.arena, value}; }

  /// The tensor that `value` stands for, named `label` in messages. Throws Malformed if it is none.
  Tensor tensor(Value value, std::string_view label);
  StateDict leaves_in(Value tree);
  /// The tensors in nested dicts, with their keys joined by dots.
  std::vector<NamedTensor> tensors_in(Value tree);
  /// The top-level entries, each as one value, other than those that `is_taken` accepts.
  StateDict entries_except(const std::function<bool(std::string_view key)>& is_taken) const;

 private:
  Location path_;
  std::string name_;
  Document document_;
  TensorRebuilder rebuilder_;
};

/// Opens files that hold dicts on several threads, and yields them in their order.
Prefetcher<TorchFile> open_torch_files(const Context& context, std::vector<Location> paths);

/// Throws unless two files of one checkpoint have the same number under `key`, or both none.
void require_same_number(std::initializer_list<std::string_view> key, const TorchFile& file,
                         const TorchFile& first);

}  // namespace reshard
