#include "formats/fsdp/dtensors.h"

#include <algorithm>
#include <numeric>

#include "containers/torch/shards.h"

namespace reshard {
namespace {

using Made = Object::Made;
using ValueKind = Value::Kind;

constexpr std::string_view kSpecModule = "torch.distributed.tensor._dtensor_spec";
constexpr std::string_view kLayoutModule = "torch.distributed._mesh_layout";

Value spec_in(Value dtensor) {
  const Value state = wrapper_of(dtensor).value().state;
  return (state.is_sequence() ? state.at(1) : state).at("_spec");
}

Value axis_names_in(Value mesh) {
  return mesh.find("_mesh_dim_names").value_or(mesh.get("mesh_dim_names"));
}

Tensor all_ranks(const Dims& shape) {
  std::vector<int32_t> ranks(numel_of(shape));
  std::iota(ranks.begin(), ranks.end(), 0);
  return Tensor::literal(
      DType::kInt32, shape,
      {reinterpret_cast<const char*>(ranks.data()), ranks.size() * sizeof(int32_t)});
}

}  // namespace

FsdpMesh FsdpMesh::of(int64_t ranks, const Document& sample) {
  if (sample.root.is_none()) return {{ranks}, {}};
  const Value spec = spec_in(sample.root);
  const std::span<const Value> placements = spec.at("placements").items();
  if (placements.size() != 2 || placements[0].type_name() != "Replicate") return {{ranks}, sample};
  TensorRebuilder rebuilder("a DTensor");
  const int64_t shards =
      local_shards(wrapper_of(sample.root).value(), rebuilder, "").value().mesh[1];
  if (shards >= ranks) return {{ranks}, sample};
  if (ranks % shards != 0) {
    throw usage_error("the job shards over groups of {} ranks, and {} is no multiple of that",
                      shards, option::kDp(ranks))
        .with_hint(
            message("for another fsdp_size, pass {} with a save of the new job", option::kLike));
  }
  return {{ranks / shards, shards}, sample};
}

DTensorSaver::DTensorSaver(const FsdpMesh& mesh, int64_t rank, TorchSaver& saver)
    : saver_(saver), arena_(saver.arena()), shape_(mesh.shape), coordinate_{rank % shape_.back()} {
  if (shape_.size() == 2) coordinate_.insert(coordinate_.begin(), rank / shape_.back());
  const Value sample = arena_.retain(mesh.sample);
  tensor_class_ = sample.is_none() ? arena_.global("torch.distributed.tensor", "DTensor")
                                   : sample.object().arguments.at(1);
  const Value spec = sample.is_none() ? usual_spec() : spec_in(sample);

  const std::string_view module = spec.at("placements").at(0).module_name();
  std::vector placements{instance(module, "Shard", arena_.dict({{"dim", arena_.integer(0)}}))};
  if (shape_.size() == 2) placements.insert(placements.begin(), spec.at("placements").at(0));
  const Value order =
      arena_.object(Made::kByNew, arena_.global(kSpecModule, "ShardOrderEntry"),
                    arena_.tuple({arena_.integer(0), tuple_of({std::ssize(shape_) - 1})}));
  spec_ = edited(spec, {{"mesh", mesh_like(spec.at("mesh"))},
                        {"placements", arena_.tuple(placements)},
                        {"shard_order", arena_.tuple({order})},
                        {"use_strided_shard_as_shard_order", Arena::boolean(false)},
                        {"_hash", Value()}});
}

Value DTensorSaver::instance(std::string_view module_name, std::string_view name, Value state) {
  const Value object =
      arena_.object(Made::kByNew, arena_.global(module_name, name), arena_.tuple({}));
  Arena::set_state(object, state);
  return object;
}

Value DTensorSaver::edited(Value sample,
                           std::initializer_list<std::pair<std::string_view, Value>> changes) {
  const Value state = arena_.dict();
  for (const auto& [key, value] : sample.fields()) {
    const auto* change =
        std::ranges::find(changes, key.text(), [](const auto& one) { return one.first; });
    arena_.insert(state, key, change == changes.end() ? value : change->second);
  }
  const Value object = arena_.object(Made::kByNew, sample.object().callable, arena_.tuple({}));
  Arena::set_state(object, state);
  return object;
}

/// A spec with the fields that verl's have. The constructor fills in those that are None.
Value DTensorSaver::usual_spec() {
  // The files cannot know whether the job will run on GPUs. So the pickle asks torch when it loads.
  const Value device_type = arena_.call(
      arena_.global("builtins", "getattr"),
      {arena_.call(arena_.global("torch._C", "_get_accelerator"), {}), arena_.string("type")});
  const Value axis =
      instance(kLayoutModule, "_FlatLayout", arena_.dict({{"shape", {}}, {"stride", {}}}));
  const Value mesh =
      instance("torch.distributed.device_mesh", "DeviceMesh",
               arena_.dict({{"_device_type", device_type},
                            {"_layout", instance(kLayoutModule, "_MeshLayout",
                                                 arena_.dict({{"axes", arena_.tuple({axis})}}))},
                            {"_rank_map", {}},
                            {"_mesh_dim_names", arena_.tuple({arena_.string("fsdp")})},
                            {"_root_mesh", {}},
                            {"_flatten_rank_map", {}},
                            {"_thread_id", {}},
                            {"_flatten_mapping", {}},
                            {"_dim_group_names", arena_.list()},
                            {"_rank", {}},
                            {"_coordinate_on_dim", {}}}));
  const Value shard = instance("torch.distributed.tensor.placement_types", "Shard", arena_.dict());
  return instance(kSpecModule, "DTensorSpec",
                  arena_.dict({{"mesh", mesh},
                               {"placements", arena_.tuple({shard})},
                               {"tensor_meta", {}},
                               {"shard_order", {}},
                               {"use_strided_shard_as_shard_order", {}},
                               {"_hash", {}}}));
}

/// From torch 2.10 a mesh has sizes and strides, and later releases keep them for each axis apart.
Value DTensorSaver::layout_like(Value sample) {
  if (sample.is_none()) return sample;
  const Dims strides = dense_strides(shape_);
  std::vector<Value> axes;
  for (size_t axis = 0; sample.find("axes") && axis < shape_.size(); ++axis) {
    // An axis of one rank has no size in this form.
    const bool is_trivial = shape_[axis] == 1;
    axes.push_back(
        edited(sample.at("axes").at(0), {{"shape", tuple_of({shape_[axis]})},
                                         {"stride", tuple_of({is_trivial ? 0 : strides[axis]})}}));
  }
  return edited(
      sample,
      {{"axes", arena_.tuple(axes)}, {"shape", tuple_of(shape_)}, {"stride", tuple_of(strides)}});
}

Value DTensorSaver::mesh_like(Value sample) {
  Value names = axis_names_in(sample);
  if (!names.is_none() && names.items().size() != shape_.size()) {
    const bool was_hybrid = names.at(0).is_string("ddp");
    names = arena_.tuple({names.at(was_hybrid ? 1 : 0)});
  }
  // A mesh of all ranks on one axis uses the default process group.
  const Value groups = shape_.size() == 1 ? arena_.list({arena_.string("0")}) : arena_.list();
  const Tensor ranks = all_ranks(shape_);
  Dims numbers(ranks.numel());
  std::iota(numbers.begin(), numbers.end(), 0);
  const bool has_layout = sample.find("_layout").has_value();
  const int64_t rank = (shape_.size() == 2 ? coordinate_[0] * shape_[1] : 0) + coordinate_.back();
  return edited(sample,
                {{"_layout", layout_like(sample.get("_layout"))},
                 {"_rank_map", saver_.value_of(ranks.flatten())},
                 {"mesh", saver_.value_of(ranks)},
                 {"_flatten_rank_map", tuple_of(numbers)},
                 {"_flatten_mesh_list", tuple_of(numbers)},
                 {"_mesh_dim_names", names},
                 {"mesh_dim_names", names},
                 {"_root_mesh", {}},
                 {"_flatten_mapping", arena_.dict()},
                 {"_dim_group_names", groups},
                 {"_dim_group_infos", arena_.list()},
                 {"_rank", arena_.integer(rank)},
                 {"_coordinate_on_dim",
                  arena_.integers(coordinate_, has_layout ? ValueKind::kTuple : ValueKind::kList)},
                 {"_hash", {}}});
}

Value DTensorSaver::value_of(const Tensor& whole, std::string_view label) {
  const Box rows = Box::whole(whole.shape()).chunk(0, shape_.back(), coordinate_.back());
  const Tensor& shard = shards_.try_emplace(whole.identity(), whole.slice(rows)).first->second;
  const auto torch = [&](std::string_view module_name, std::string_view name) {
    return saver_.global(module_name, name);
  };
  const Value dtype = torch("torch", info_of(whole.dtype()).torch_name);
  const Value strides = tuple_of(dense_strides(whole.shape()));
  const Value meta =
      arena_.object(Made::kByNew, torch(spec_.module_name(), "TensorMeta"),
                    arena_.tuple({arena_.call(torch("torch", "Size"), {tuple_of(whole.shape())}),
                                  strides, dtype}));
  const Value slots = arena_.dict({{"_local_tensor", saver_.value_of(shard, label)},
                                   {"_spec", edited(spec_, {{"tensor_meta", meta}})}});
  const Value wrapper = arena_.tuple(
      {tensor_class_, dtype, tuple_of(whole.shape()), strides, /*offset=*/arena_.integer(0),
       arena_.call(torch("torch.serialization", "_get_layout"), {arena_.string("torch.strided")}),
       arena_.call(torch("torch", "device"), {arena_.string("cpu")}),
       /*requires_grad=*/Arena::boolean(false)});
  return arena_.call(torch("torch._tensor", "_rebuild_from_type_v2"),
                     {torch("torch._utils", "_rebuild_wrapper_subclass"), tensor_class_, wrapper,
                      arena_.tuple({Value(), slots})});
}

}  // namespace reshard
