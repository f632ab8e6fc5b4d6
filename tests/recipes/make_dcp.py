"""PyTorch's distributed checkpoints (DCP), in their variants."""

import datetime
import io
import pickle
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from recipes.answers import live_slots, live_weights
from recipes.case import Case, Saved, main
from recipes.sharding import trained_fsdp2


def plain_dcp(with_optimizer=True, under=None, writer_options=None, use_collectives=True, **setup):
    model, optimizer = trained_fsdp2(**setup)
    weights, state = get_state_dict(model, optimizer)
    tree = {"model": weights, "optim": state} if with_optimizer else {"model": weights}
    dcp.save(
        {under: tree} if under else tree,
        storage_writer=dcp.FileSystemWriter("input", **(writer_options or {})),
        use_collectives=use_collectives,
    )
    return Saved(live_weights(model), live_slots(model, optimizer) if with_optimizer else None)


def zstd_dcp(**setup):
    # Built here so that the other cases can be made without zstandard.
    return plain_dcp(writer_options={"_extensions": [ZStandard()]}, **setup)


def hugging_face_dcp(**setup):
    model, _ = trained_fsdp2(**setup)
    writer = dcp.HuggingFaceStorageWriter("input", save_distributed=True)
    dcp.save(get_model_state_dict(model), storage_writer=writer)
    return Saved(live_weights(model))


def torchtitan_step(**setup):
    model, optimizer = trained_fsdp2(**setup)
    flattened = StateDictOptions(flatten_optimizer_state_dict=True)
    losses = io.BytesIO()
    torch.save([3.5, 2.25], losses)
    rank = dist.get_rank()
    tree = {
        **get_model_state_dict(model),
        "optimizer": get_optimizer_state_dict(model, optimizer, options=flattened),
        "lr_scheduler": torch.optim.lr_scheduler.LinearLR(optimizer).state_dict(),
        "dataloader": {
            f"dp_rank_{rank}": pickle.dumps({"sample": 7 + rank}),
            "world_size": dist.get_world_size(),
        },
        "train_state": {
            "step": torch.tensor(3, dtype=torch.int32),
            "ntokens_seen": 444,
            "losses": losses,
            "elapsed": datetime.timedelta(seconds=5),
        },
    }
    dcp.save(tree, checkpoint_id="input/step-3")
    return Saved(live_weights(model), live_slots(model, optimizer), path="input/step-3")


def odd_tensors():
    rows = 5
    integers = ("int8", "uint8", "int16", "int32", "int64")
    tensors = {
        "scalar": torch.randn(()),
        "count": torch.randint(1 << 40, ()),
        "none": torch.randn(0),
        "no_rows": torch.randn(0, 4),
        "one_row": torch.randn(1, 6),
        "bool": torch.randn(rows, 3) > 0,
        "f64": torch.randn(rows).double(),
        "f16": torch.randn(3, rows).half(),
        "cube": torch.randn(2, 3, rows),
        "e4m3": torch.randn(rows, 4).to(torch.float8_e4m3fn),
        "e5m2": torch.randn(rows, 4).to(torch.float8_e5m2),
        **{name: torch.randint(100, (rows, 2)).to(getattr(torch, name)) for name in integers},
        "transposed": torch.randn(4, rows).t(),
        "channels_last": torch.randn(2, 3, 2, rows).to(memory_format=torch.channels_last),
        "slice": torch.randn(50)[7:19],
        "special": torch.tensor([float("nan"), float("inf"), -0.0, 1e-42]),
        "naïve.名": torch.randn(rows),
    }
    cut_along = {
        0: ("no_rows", "one_row", "bool", "f64", "e4m3", "int8", "int64", "naïve.名"),
        1: ("f16", "e5m2"),
        2: ("cube",),
    }
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    sharded = {
        # Every rank has the same values, and gloo could not scatter some of these dtypes.
        name: distribute_tensor(tensors[name], mesh, [Shard(dim)], src_data_rank=None)
        for dim, names in cut_along.items()
        for name in names
    }
    dcp.save({"model": tensors | sharded}, checkpoint_id="input")
    return Saved(tensors)


CASES = {
    "dcp-fsdp2-tp2": Case(
        "FSDP2 x tensor parallel, 2x2: row, column and strided shards, model and AdamW in one DCP.",
        partial(plain_dcp, mesh={"fsdp": 2, "tp": 2}, depth=1, dim=12, hidden=20, vocab=24),
        world=4,
    ),
    "dcp-fsdp2-tp2-uneven": Case(
        "FSDP2 x tensor parallel, 2x2, with sizes that the FSDP degree does not divide.",
        partial(plain_dcp, with_optimizer=False, mesh={"fsdp": 2, "tp": 2}, dim=13, hidden=22),
        world=4,
    ),
    "dcp-hsdp-2x2": Case(
        "Hybrid sharding, 2 replicas x 2 shards: each chunk is stored once, by either replica.",
        partial(plain_dcp, mesh={"replica": 2, "fsdp": 2}, depth=1),
        world=4,
    ),
    "dcp-titan-w2": Case(
        "A torchtitan-like step folder: weights without a prefix, flattened optimizer, loader, "
        "scheduler, counters.",
        partial(torchtitan_step, depth=1),
        world=2,
    ),
    "dcp-app-state-w2": Case(
        "The DCP tutorial's tree, app.model and app.optim, written by 3 threads per rank.",
        partial(plain_dcp, under="app", writer_options={"thread_count": 3}, depth=1),
        world=2,
    ),
    "dcp-zstd-w2": Case(
        "DCP with the zstd stream extension, model and AdamW.", partial(zstd_dcp, depth=1), world=2
    ),
    "dcp-file-per-item-w2": Case(
        "DCP with single_file_per_rank=False: one file per chunk, tied embeddings.",
        partial(
            plain_dcp,
            with_optimizer=False,
            writer_options={"single_file_per_rank": False},
            depth=1,
            tied=True,
        ),
        world=2,
    ),
    "dcp-rank-metadata-w2": Case(
        "DCP saved with use_collectives=False: no .metadata but one __R.metadata per rank; "
        "buffers are in both.",
        partial(plain_dcp, with_optimizer=False, use_collectives=False, depth=1, buffers=True),
        world=2,
    ),
    "dcp-safetensors-items-w2": Case(
        "FileSystemWriter with the SAFETENSORS format: .distcp files that are safetensors, and "
        "wrong offsets in .metadata.",
        partial(
            plain_dcp,
            with_optimizer=False,
            writer_options={"serialization_format": SerializationFormat.SAFETENSORS},
            depth=1,
        ),
        world=2,
    ),
    "dcp-hf-safetensors-w3": Case(
        "HuggingFaceStorageWriter with save_distributed: a safetensors file per rank, offsets in "
        "its metadata.",
        partial(hugging_face_dcp, buffers=True),
        world=3,
    ),
    "dcp-odd-tensors-w3": Case(
        "Scalars, empty tensors and shards, bool, integers, float8, NaN, strided items and a "
        "non-ASCII name.",
        odd_tensors,
        world=3,
    ),
    "dcp-w2-torch214": Case(
        "Model and AdamW in one DCP by torch 2.14 on Python 3.13, whose paths pickle as "
        "pathlib._local.",
        partial(plain_dcp, depth=1),
        world=2,
    ),
}

if __name__ == "__main__":
    main(CASES, __doc__)
