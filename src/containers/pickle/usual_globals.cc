// The globals that are no cause for concern. Each only makes a tensor, a container or a record.
#include <algorithm>
#include <array>

#include "base/text.h"
#include "containers/stored_files.h"

namespace reshard {
namespace {

struct Module {
  std::string_view name;
  /// The names of the module's globals, separated by spaces.
  std::string_view globals;
};

constexpr std::string_view kBuiltins =
    "set frozenset bytearray bytes complex dict list tuple int long float range xrange slice";
constexpr std::string_view kPaths = "PosixPath PurePosixPath";
constexpr std::string_view kNumpyMakers = "_reconstruct scalar";
constexpr std::string_view kPlacements = "Shard _StridedShard Replicate Partial";
constexpr std::string_view kTensorSpec = "DTensorSpec TensorMeta ShardOrderEntry";

constexpr auto kModules = std::to_array<Module>({
    {"builtins", kBuiltins},
    {"__builtin__", kBuiltins},
    {"_codecs", "encode"},
    {"_io", "BytesIO"},
    {"argparse", "Namespace"},
    {"collections", "OrderedDict defaultdict Counter"},
    {"datetime", "datetime timedelta"},
    {"signal", "Signals"},
    {"numpy._core.numeric", "_frombuffer"},
    {"pathlib", kPaths},
    {"pathlib._local", kPaths},
    {"numpy", "dtype ndarray"},
    {"numpy.core.multiarray", kNumpyMakers},
    {"numpy._core.multiarray", kNumpyMakers},
    {"torch", "Size Tensor device strided contiguous_format"},
    {"torch.storage", "UntypedStorage TypedStorage"},
    {"torch.serialization", "_get_layout"},
    {"torch.nn.parameter", "Parameter"},
    {"torch._tensor", "_rebuild_from_type _rebuild_from_type_v2"},
    {"torch._utils",
     "_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter "
     "_rebuild_parameter_with_state _rebuild_wrapper_subclass _rebuild_sparse_tensor "
     "_rebuild_qtensor _rebuild_meta_tensor_no_storage"},
    {"torch.distributed.checkpoint.filesystem", "_StorageInfo"},
    {"torch.distributed.checkpoint.metadata",
     "Metadata MetadataIndex StorageMeta TensorStorageMetadata BytesStorageMetadata "
     "ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING"},
    {"torch.distributed.checkpoint.planner",
     "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData"},
    {"torch.distributed.device_mesh", "DeviceMesh"},
    {"torch.distributed._mesh_layout", "_MeshLayout _FlatLayout"},
    {"torch.distributed.tensor", "DTensor"},
    {"torch.distributed.tensor._dtensor_spec", kTensorSpec},
    {"torch.distributed.tensor.placement_types", kPlacements},
    {"torch.distributed.remote_device", "_remote_device"},
    {"torch.distributed._shard.metadata", "ShardMetadata"},
    {"torch.distributed._shard.sharded_tensor.api",
     "ShardedTensor ShardedTensor.ProcessGroupState"},
    {"torch.distributed._shard.sharded_tensor.shard", "Shard"},
    {"torch.distributed._shard.sharded_tensor.metadata",
     "ShardedTensorMetadata TensorProperties MEM_FORMAT_ENCODING"},
    {"torch.distributed._shard.sharding_spec.api", "EnumerableShardingSpec"},
    {"torch.distributed._shard.sharding_spec.chunk_sharding_spec", "ChunkShardingSpec"},
    {"deepspeed.runtime.fp16.loss_scaler", "LossScaler DynamicLossScaler"},
    {"deepspeed.runtime.zero.config", "ZeroStageEnum"},
    {"deepspeed.utils.tensor_fragment", "fragment_address"},
    {"megatron.core.enums", "ModelType"},
    {"megatron.core.transformer.enums", "AttnBackend InferenceCudaGraphScope"},
    {"megatron.core.rerun_state_machine", "RerunDiagnostic RerunMode RerunState"},
    {"megatron.core.dist_checkpointing.strategies.torch", "MCoreSavePlan"},
    {"accelerate.state", "PartialState"},
    {"accelerate.utils.dataclasses", "DeepSpeedPlugin DistributedType"},
    {"transformers.integrations.deepspeed", "HfDeepSpeedConfig HfTrainerDeepSpeedConfig"},
    {"transformers.trainer_pt_utils", "AcceleratorConfig"},
    {"transformers.trainer_utils", "HubStrategy IntervalStrategy SaveStrategy SchedulerType"},
    {"transformers.training_args", "OptimizerNames TrainingArguments"},
});

}  // namespace

bool is_usual_global(std::string_view global) {
  if (global.starts_with("torch.")) {
    const std::string_view name = global.substr(global.find('.') + 1);
    if (!name.empty() &&
        (find_dtype(&DTypeInfo::torch_name, name) || find_dtype(&DTypeInfo::storage_class, name)))
      return true;
  }
  return std::ranges::any_of(kModules, [&](const Module& module) {
    if (!global.starts_with(formatted("{}.", module.name))) return false;
    const std::vector<std::string> names = split(module.globals, ' ');
    return std::ranges::count(names, global.substr(module.name.size() + 1)) > 0;
  });
}

}  // namespace reshard
