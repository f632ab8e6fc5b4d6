#include "containers/torch/shards.h"

#include <algorithm>

#include "base/text.h"

namespace reshard {
namespace {

/// The product of a size or of nested sizes.
int64_t axis_size(Value sizes) {
  return sizes.is_sequence() ? checked_numel(sizes.dims()) : sizes.integer();
}

Dims mesh_shape(Value mesh, TensorRebuilder& rebuilder) {
  const std::optional<Value> layout = mesh.find("_layout");
  if (!layout) return rebuilder.rebuild(mesh.at("mesh"), "mesh").shape();  // Before torch 2.10.
  Dims shape;
  if (const std::optional<Value> axes = layout->find("axes")) {
    for (const Value axis : axes->items()) shape.push_back(axis_size(axis.at("shape")));
  } else if (const Value sizes = layout->at("shape"); sizes.is_sequence()) {
    for (const Value size : sizes.items()) shape.push_back(axis_size(size));
  } else {
    shape.push_back(sizes.integer());
  }
  return shape;
}

Degrees degrees_of(Value mesh, const Dims& shape) {
  const Value names = mesh.find("_mesh_dim_names").value_or(mesh.get("mesh_dim_names"));
  if (names.is_none()) return {};
  int64_t tp = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const std::string name = lowercase(names.at(axis).text());
    if (is_one_of(name, {"tp", "tensor", "tensor_parallel", "model"})) tp *= shape[axis];
  }
  return {.dp = numel_of(shape) / tp, .tp = tp};
}

struct Cut {
  size_t mesh_axis;
  /// 1 for a plain Shard. For a _StridedShard, how many parts the axis was already in.
  int64_t split_factor;
};

/// The cuts of each axis of the tensor, in the order of the mesh.
std::vector<std::vector<Cut>> cuts_of(Value placements, int64_t rank) {
  std::vector<std::vector<Cut>> cuts(rank);
  for (size_t mesh_axis = 0; mesh_axis < placements.items().size(); ++mesh_axis) {
    const Value placement = placements.at(mesh_axis);
    if (placement.type_name() == "Replicate") continue;
    if (!is_one_of(placement.type_name(), {"Shard", "_StridedShard"})) {
      throw Malformed("it has the placement {}, so no rank holds its values as they are",
                      placement.describe());
    }
    const int64_t dim = placement.at("dim").integer();
    if (dim < -rank || dim >= rank) throw Malformed("it is cut on axis {}, which it lacks", dim);
    const Value factor = placement.get("split_factor");
    cuts[dim < 0 ? dim + rank : dim].push_back(
        {mesh_axis, factor.is_none() ? 1 : factor.integer()});
  }
  return cuts;
}

/// The mesh axes in the order in which they cut. A strided shard comes after as many of the later
/// cuts as its factor says, which is how FSDP2 shards what tensor parallelism has already cut.
std::vector<size_t> cutting_order(const std::vector<Cut>& cuts, const Dims& mesh) {
  std::vector<size_t> order;
  for (auto cut = cuts.rbegin(); cut != cuts.rend(); ++cut) {
    auto place = order.begin();
    int64_t parts = 1;
    while (parts < cut->split_factor && place != order.end()) parts *= mesh[*place++];
    if (parts != cut->split_factor) {
      throw Malformed("its shards are strided in a way that makes no single box");
    }
    order.insert(place, cut->mesh_axis);
  }
  return order;
}

/// From torch 2.10 the order can be stated outright, and must then be the one that we use.
void check_stated_order(Value spec, size_t axis, const std::vector<size_t>& order) {
  const Value entries = spec.get("shard_order");
  if (entries.is_none()) return;
  for (const Value entry : entries.items()) {
    const Value fields = entry.object().arguments;
    if (std::cmp_equal(fields.at(0).integer(), axis) &&
        fields.at(1).dims() != Dims(order.begin(), order.end())) {
      throw Malformed("its shard_order disagrees with its placements");
    }
  }
}

LocalShards from_dtensor(const WrapperTensor& wrapper, TensorRebuilder& rebuilder,
                         std::string_view name) {
  const Value slots = wrapper.state.is_sequence() ? wrapper.state.at(1) : wrapper.state;
  const Value spec = slots.at("_spec");
  const Value mesh = spec.at("mesh");
  const Value placements = spec.at("placements");
  LocalShards shards{.mesh = mesh_shape(mesh, rebuilder)};
  if (checked_numel(shards.mesh) == 0) throw Malformed("its mesh is empty");
  shards.degrees = degrees_of(mesh, shards.mesh);
  const Value coordinate = mesh.at("_coordinate_on_dim");
  if (coordinate.is_none()) return shards;  // This rank is not in the mesh.
  shards.coordinate = coordinate.dims();
  if (placements.items().size() != shards.mesh.size() ||
      !Box{shards.coordinate, Dims(shards.mesh.size(), 1)}.fits_in(shards.mesh)) {
    throw Malformed("its placements and coordinates do not fit its mesh");
  }

  Box box = Box::whole(wrapper.shape);
  const std::vector<std::vector<Cut>> cuts = cuts_of(placements, std::ssize(wrapper.shape));
  for (size_t axis = 0; axis < cuts.size(); ++axis) {
    if (cuts[axis].size() > 1 && contains(wrapper.module_name, "._tensor") &&
        std::ranges::all_of(cuts[axis], [](const Cut& cut) { return cut.split_factor == 1; })) {
      throw Malformed("it is cut twice on one axis, and torch before 2.5 left out in which order");
    }
    const std::vector<size_t> order = cutting_order(cuts[axis], shards.mesh);
    check_stated_order(spec, axis, order);
    for (const size_t by : order) box = box.chunk(axis, shards.mesh[by], shards.coordinate[by]);
  }
  const Tensor local = rebuilder.rebuild(slots.at("_local_tensor"), name);
  if (local.shape() != box.shape && (local.numel() > 0 || !box.is_empty())) {
    throw Malformed("this rank should hold {}, but its shard has the shape {}", to_string(box),
                    to_string(local.shape()));
  }
  shards.pieces.push_back({box.origin, local});
  return shards;
}

/// The state is: the local shards, the metadata of all shards, the process group, and more.
LocalShards from_sharded_tensor(const WrapperTensor& wrapper, TensorRebuilder& rebuilder,
                                std::string_view name) {
  const Value group = wrapper.state.at(2);
  LocalShards shards{.mesh = {group.at("local_world_size").integer()},
                     .coordinate = {group.at("local_rank").integer()},
                     .rank = group.at("global_rank").integer(),
                     .degrees = {.dp = group.at("global_world_size").integer(), .tp = 1}};
  if (checked_numel(shards.mesh) == 0) throw Malformed("its process group is empty");
  for (const Value shard : wrapper.state.at(0).items()) {
    const Value metadata = shard.at("metadata");
    const Tensor local = rebuilder.rebuild(shard.at("tensor"), name);
    if (local.shape() != metadata.at("shard_sizes").dims()) {
      throw Malformed("a shard has another shape than its metadata give");
    }
    shards.pieces.push_back({metadata.at("shard_offsets").dims(), local});
  }
  return shards;
}

}  // namespace

std::optional<LocalShards> local_shards(const WrapperTensor& wrapper, TensorRebuilder& rebuilder,
                                        std::string_view name) {
  if (wrapper.class_name == "DTensor") return from_dtensor(wrapper, rebuilder, name);
  if (wrapper.class_name == "ShardedTensor") return from_sharded_tensor(wrapper, rebuilder, name);
  return std::nullopt;
}

}  // namespace reshard
