"""What the ranks run for test_real_ranks.py. One launch saves every folder."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from recipes.answers import live_slots, live_weights
from recipes.cpu_shims import allow_fsdp1_on_cpu
from recipes.models import Block, Net
from recipes.training import train


def large_tensors():
    """A few megabytes each, in odd sizes that fit no window or tile of the executor."""
    torch.manual_seed(0)
    return {
        "rows.weight": torch.randn(701, 503),
        "columns.weight": torch.randn(1201, 1103),
        "thin.weight": torch.randn(100_003, 7).bfloat16(),
        "long.weight": torch.randn(3, 300_007),
        "middle.weight": torch.randn(61, 67, 71).double(),
        "transposed.weight": torch.randn(1103, 1201).t(),
        "norm.weight": torch.randn(5),
        "buffer": torch.randn(2, 3),
    }


def _cut(tensors, mesh, dims):
    """Keeps the strides of each piece, which distribute_tensor would make contiguous."""
    sharded = dict(tensors)
    for name, dim in dims.items():
        whole = tensors[name]
        piece = whole.chunk(mesh.size(), dim)[mesh.get_rank()].clone()
        sharded[name] = DTensor.from_local(
            piece, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride()
        )
    return sharded


def _save_per_rank(tree, folder):
    Path(folder).mkdir(exist_ok=True)
    name = f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(tree, Path(folder, name))


def save_with_idle_ranks(folder):
    """One rank writes the one tensor. The others, and its second thread, leave empty files."""
    dcp.save({"w": torch.arange(6.0)}, storage_writer=dcp.FileSystemWriter(folder, thread_count=2))


def save_large(folder):
    dims = {"rows": 0, "columns": 1, "thin": 1, "long": 1, "middle": 1, "transposed": 1, "norm": 0}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tree = _cut(large_tensors(), mesh, {f"{name}.weight": dim for name, dim in dims.items()})
    # safetensors takes only contiguous tensors.
    dense = {name: tensor.contiguous() for name, tensor in tree.items()}
    in_turns = {name: 1 + i % 3 for i, name in enumerate(tree)}
    # The buffer is written once, so most ranks have nothing for the second group.
    buffer_apart = {name: 2 if name == "buffer" else 1 for name in tree}

    def by_file_system(name, tensors, **options):
        writer = dcp.FileSystemWriter(folder / name, sync_files=False, **options)
        dcp.save({"model": tensors}, storage_writer=writer)

    def by_hugging_face(name, **options):
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True, **options)
        dcp.save(dense, storage_writer=writer)

    by_file_system("dcp", tree)
    by_file_system("zstd", tree, _extensions=[ZStandard()])
    by_file_system("safetensors", dense, serialization_format=SerializationFormat.SAFETENSORS)
    by_hugging_face("hf-groups", fqn_to_index_mapping=in_turns)
    by_hugging_face("hf-uneven-groups", fqn_to_index_mapping=buffer_apart)
    by_hugging_face("hf-consolidated", fqn_to_index_mapping=in_turns, enable_consolidation=True)
    _save_per_rank(tree, folder / "per-rank")


def save_drifted(folder):
    """Each rank's copy holds its own rank."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    own = torch.full((2, 3), float(dist.get_rank()))
    rows = distribute_tensor(torch.ones(6, 2), mesh, [Shard(0)])
    copies = DTensor.from_local(own, mesh, [Replicate()])
    _save_per_rank({"rows.weight": rows, "copied.weight": copies}, folder / "drifted-weight")
    _save_per_rank({"rows.weight": rows, "running_mean": own}, folder / "drifted-buffer")


LOCAL_SETUPS = {
    "local-flat": {"use_orig_params": False},
    "local-flat-bf16": {"use_orig_params": False, "dtype": torch.bfloat16},
    "local-orig": {"use_orig_params": True},
    "local-orig-tied": {"use_orig_params": True, "tied": True},
    "local-orig-tied-bf16": {"use_orig_params": True, "tied": True, "dtype": torch.bfloat16},
    "local-orig-groups": {"use_orig_params": True, "has_groups": True},
}


def _save_local(folder, use_orig_params, tied=False, has_groups=False, dtype=torch.float32):
    """The calls and names of accelerate's save_state for LOCAL_STATE_DICT."""
    torch.manual_seed(0)
    model = FullyShardedDataParallel(
        Net(tied=tied, buffers=True).to(dtype),
        device_id=torch.device("cpu"),
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        use_orig_params=use_orig_params,
    )
    groups = {}
    for name, parameter in model.named_parameters():
        groups.setdefault(has_groups and name.endswith("bias"), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], lr=0.01)
    train(model, optimizer, model.random_batch, steps=1)

    folder.mkdir(exist_ok=True)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
        torch.save(model.state_dict(), folder / f"pytorch_model_fsdp_rank{dist.get_rank()}.bin")
        state = FullyShardedDataParallel.optim_state_dict(model, optimizer)
    dcp.save({"optimizer": state}, checkpoint_id=folder / "optimizer_0")
    answers = {"model": live_weights(model), "optimizer": live_slots(model, optimizer)}
    if dist.get_rank() == 0:
        torch.save(answers, folder.with_suffix(".answers"))


def save_all(folder):
    save_large(folder)
    save_drifted(folder)
    save_with_idle_ranks(folder / "idle")
    allow_fsdp1_on_cpu()
    for name, setup in LOCAL_SETUPS.items():
        _save_local(folder / name, **setup)
