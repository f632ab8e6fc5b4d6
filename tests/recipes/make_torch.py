"""Files from one process: torch.save in its variants, and Hugging Face sharded folders."""

import argparse
import collections
import datetime
import enum
import pathlib
import zipfile
from functools import partial

import numpy as np
import torch
from torch import nn

from recipes.answers import live_weights
from recipes.case import Case, Saved, main
from recipes.models import tiny_llama
from recipes.training import adamw, train, trained_net

FILE = "input/model.pt"


def state_dict(save_options=None, **net):
    model, _ = trained_net(**net)
    torch.save(model.state_dict(), FILE, **(save_options or {}))
    return Saved(live_weights(model), path=FILE)


def without_crc():
    torch.serialization.set_crc32_options(False)
    return state_dict()


def repacked(compression=zipfile.ZIP_STORED, zip64=False):
    """What unzipping and zipping again with an ordinary tool leaves."""
    weights = state_dict().weights
    with zipfile.ZipFile(FILE) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    if zip64:
        # Every size and offset then goes through the zip64 extra field, as beyond 4 GiB.
        zipfile.ZIP64_LIMIT = 0
    with zipfile.ZipFile(FILE, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    torch.testing.assert_close(dict(torch.load(FILE)), weights, rtol=0, atol=0)
    return Saved(weights, path=FILE, real=False)


def views():
    base, flat = torch.randn(6, 10), torch.randn(200)
    tensors = {
        "base": base,
        "same": base,
        "transposed": base.t(),
        "rows": base[2:5],
        "columns": base[:, 3:7],
        "stepped": base[::2, 1::3],
        "diagonal": base.diagonal(),
        "element": base[4, 4],
        "empty": base[3:3],
        "first": flat[:24].view(4, 6),
        "second": flat[31:91].view(3, 4, 5),
        "permuted": flat[100:160].view(3, 4, 5).permute(2, 0, 1),
        "expanded": flat[190:195].expand(4, 5),
        "windows": flat[:20].unfold(0, 5, 3),
        "unit_dims": flat[7:12].as_strided((1, 5, 1), (77, 1, 9)),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    }
    torch.save(tensors, FILE)
    return Saved(tensors, path=FILE)


def dtypes():
    shape = (3, 5)

    def random(dtype_name):
        return (torch.rand(shape) * 100).to(getattr(torch, dtype_name))

    names = (
        *("float64", "float32", "float16", "bfloat16"),
        *("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
    )
    tensors = {name: random(name) for name in names} | {
        "bool": torch.rand(shape) > 0.5,
        "complex64": torch.randn(shape, dtype=torch.complex64),
        "uint16_offset": random("uint16").flatten()[3:9],
        "float8_transposed": random("float8_e4m3fn").transpose(0, 1),
    }
    torch.save(tensors, FILE)
    return Saved(tensors, path=FILE)


class Tagged(torch.Tensor):
    """A tensor subclass that no reader knows."""


def parameters():
    with_state = nn.Parameter(torch.randn(4, 3))
    with_state.tensor_model_parallel = True
    with_state.partition_dim = 0
    noted = torch.randn(4)
    noted.note = "kept"
    tensors = collections.OrderedDict(
        parameter=nn.Parameter(torch.randn(4, 2)),
        frozen=nn.Parameter(torch.randn(4), requires_grad=False),
        with_state=with_state,
        noted=noted,
        needs_grad=torch.randn(2, 4, requires_grad=True),
        subclass=torch.randn(4, 4).as_subclass(Tagged),
        negated=torch.randn(4, dtype=torch.complex64).conj().imag,
    )
    torch.save(tensors, FILE)
    plain = {
        name: tensor.detach().as_subclass(torch.Tensor).resolve_neg()
        for name, tensor in tensors.items()
    }
    return Saved(plain, path=FILE)


class Phase(enum.Enum):
    TRAIN = 1


class Settings:
    def __init__(self):
        self.name = "run"
        self.sizes = {1, 2}


def training_state(key="model", protocol=2, **net):
    model, optimizer = trained_net(**net)
    loop = []
    loop.append(loop)
    tree = {
        key: model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "epoch": 3,
        "tokens": 1 << 70,
        "args": argparse.Namespace(
            lr=0.01,
            out=pathlib.PurePosixPath("runs/a"),
            dtype=torch.bfloat16,
            phase=Phase.TRAIN,
            device=torch.device("cuda", 1),
            shape=torch.Size([2, 3]),
        ),
        "best": np.float64(0.25),
        "history": np.arange(6, dtype=np.float32).reshape(2, 3),
        "settings": Settings(),
        "numpy_rng": np.random.RandomState(1).get_state(),
        "blob": bytes(range(256)),
        "buffer": bytearray(b"\x00\xff"),
        "counts": collections.defaultdict(int, a=1),
        "tags": frozenset("ab"),
        "loop": loop,
        "z": 1j,
        "when": datetime.datetime(2024, 1, 2),
        "span": range(3),
        "keys": {(1, 2): None, 3: -1.5},
    }
    torch.save(tree, FILE, pickle_protocol=protocol)
    return Saved(live_weights(model), path=FILE)


def hugging_face(safetensors, tied=False, dtype=torch.float32, max_shard_size="8KB"):
    # Imported here because the case for torch 2.1 is made without it.
    from huggingface_hub import save_torch_state_dict

    model = tiny_llama(tied, dtype)
    train(model, adamw(model), lambda: torch.randint(model.config.vocab_size, (2, 9)))
    if safetensors:
        model.save_pretrained("input", max_shard_size=max_shard_size)
    else:
        # transformers 5 cannot write .bin files; this is the splitter that version 4 calls.
        save_torch_state_dict(
            model.state_dict(), "input", max_shard_size=max_shard_size, safe_serialization=False
        )
        model.config.save_pretrained("input")
    return Saved(live_weights(model), packages=("transformers", "huggingface_hub"))


class CallsPrint:
    def __reduce__(self):
        return print, ("this pickle was executed",)


def beside_a_call():
    weights = {"dense.weight": torch.randn(3, 3)}
    torch.save({"model": weights, "hook": CallsPrint()}, FILE)
    return Saved(weights, path=FILE)


def without_dense_bytes(kind):
    odd = torch.eye(4).to_sparse() if kind == "sparse" else torch.empty(4, 4, device="meta")
    torch.save({"dense.weight": torch.randn(3, 3), "odd.weight": odd}, FILE)
    return Saved(path=FILE, refuse=["odd.weight", kind])


CASES = {
    "plain": Case(
        "A state_dict with buffers, torch.save defaults.", partial(state_dict, buffers=True)
    ),
    "tied-bf16": Case(
        "bfloat16, two names on one storage.", partial(state_dict, tied=True, dtype=torch.bfloat16)
    ),
    "plain-torch21": Case(
        "A state_dict by torch 2.1: fewer bookkeeping records.", partial(state_dict, buffers=True)
    ),
    "legacy": Case(
        "The format before zip, with tied weights.",
        partial(state_dict, {"_use_new_zipfile_serialization": False}, tied=True, buffers=True),
    ),
    "protocol4": Case(
        "pickle_protocol=4: frames, STACK_GLOBAL, MEMOIZE.",
        partial(state_dict, {"pickle_protocol": 4}),
    ),
    "no-crc": Case(
        "Saved with CRC computation switched off: the CRC fields are not real.", without_crc
    ),
    "zip64": Case(
        "Repacked with zip64 fields everywhere, without alignment or descriptors.",
        partial(repacked, zip64=True),
    ),
    "deflated": Case(
        "Repacked with deflate, which torch.load accepts.", partial(repacked, zipfile.ZIP_DEFLATED)
    ),
    "views": Case(
        "Views of shared storages: offsets, transposes, steps, stride 0, overlap, empty.", views
    ),
    "dtypes": Case("Every common dtype, including those stored by _rebuild_tensor_v3.", dtypes),
    "parameters": Case(
        "Parameters, tensors with attributes, a subclass, and a view with the neg bit.", parameters
    ),
    "training": Case(
        "Weights under 'model' beside an optimizer, Namespace, numpy values, unknown classes and "
        "a cycle.",
        training_state,
    ),
    "training-protocol5": Case(
        "The same kind of tree in pickle protocol 5, weights under 'state_dict'.",
        partial(training_state, key="state_dict", protocol=5, depth=1),
    ),
    "hf-bin-sharded": Case(
        "pytorch_model-0000i-of-0000n.bin with its index.", partial(hugging_face, safetensors=False)
    ),
    "hf-safetensors-sharded": Case(
        "model-0000i-of-0000n.safetensors with its index.",
        partial(hugging_face, safetensors=True, dtype=torch.bfloat16),
    ),
    "hf-safetensors-tied": Case(
        "save_pretrained of a tied model leaves lm_head out.",
        partial(hugging_face, safetensors=True, tied=True, max_shard_size="1GB"),
        needs="lm_head.weight is in no file: config.json's tie_word_embeddings says that it is "
        "model.embed_tokens.weight.",
    ),
    "pickle-with-call": Case(
        "Weights beside an object whose pickle calls print: read the weights, call nothing.",
        beside_a_call,
    ),
    "sparse": Case(
        "One weight is a sparse tensor: it must not be dropped silently.",
        partial(without_dense_bytes, "sparse"),
    ),
    "meta": Case(
        "One weight is on the meta device and has no bytes.", partial(without_dense_bytes, "meta")
    ),
}

if __name__ == "__main__":
    main(CASES, __doc__)
