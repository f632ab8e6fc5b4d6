// Pickles one rank's DTensors, as torch.save does.
//
// A job can copy a DTensor into its model only if their meshes are equal, down to the names of the
// axes and the type of device. How a mesh is pickled also changes between releases of torch. So a
// DTensor that the job saved itself serves as the sample for all of this, where there is one.
#pragma once

#include "containers/torch/save.h"

namespace reshard {

/// The key in `Checkpoint::templates` of a saved DTensor.
inline constexpr const char* kDTensorTemplate = "dtensor";

/// The ranks of an FSDP2 job.
struct FsdpMesh {
  /// One axis, or two for hybrid sharding. Tensors are cut over the last one.
  Dims shape;
  /// The call that rebuilds a DTensor of the job. Without one, the dialect is that of torch 2.13.
  Document sample;

  /// Like verl, this keeps the size of a sample's groups of shards while the job has more ranks.
  static FsdpMesh of(int64_t ranks, const Document& sample);
};

class DTensorSaver {
 public:
  DTensorSaver(const FsdpMesh& mesh, int64_t rank, TorchSaver& saver);

  /// This rank's rows of `whole`. Copies of one Tensor share a storage.
  Value value_of(const Tensor& whole, std::string_view label);

 private:
  /// An object of the class of `sample` with its fields, of which `changes` replace those it has.
  Value edited(Value sample, std::initializer_list<std::pair<std::string_view, Value>> changes);
  Value instance(std::string_view module_name, std::string_view name, Value state);
  Value tuple_of(const Dims& numbers) { return arena_.integers(numbers, Value::Kind::kTuple); }
  Value usual_spec();
  Value mesh_like(Value sample);
  Value layout_like(Value sample);

  TorchSaver& saver_;
  Arena& arena_;
  Dims shape_;
  Dims coordinate_;
  Value tensor_class_;
  /// The DTensorSpec of any tensor on this rank, but for its shape and dtype.
  Value spec_;
  std::unordered_map<const void*, Tensor> shards_;
};

}  // namespace reshard
