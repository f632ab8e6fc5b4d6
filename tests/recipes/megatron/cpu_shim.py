"""Importing this lets megatron-core be imported and run without a GPU.

It changes torch for the whole process, so tests reach it only through `worker.Worker`. What
Megatron saves is as usual, except that storages are on "cpu" and the CUDA generator's state is
made up.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
import typing
import warnings
from importlib.util import find_spec
from unittest.mock import MagicMock

import numpy as np
import torch
import torch.distributed as dist
import torch.utils._device
import typing_extensions

# Packages that may be missing, and the modules that need them. None of those runs on a CPU.
_UNUSED_IMPORTERS = {
    "six": ["six"],
    "triton": [
        "megatron.core.ssm.ops.common.causal_conv1d_varlen",
        "megatron.core.ssm.ops.mamba2.batch_invariant_decode",
        "megatron.core.ssm.ops.mamba2.batch_invariant_decode_rows",
        "megatron.core.ssm.ops.mamba2.ssd_combined",
        "megatron.core.transformer.moe.ops.paged_stash",
    ],
}


class _Idle(contextlib.nullcontext):
    """A stream or an event with nothing to wait for."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, _):
        return _returning(self)


def _returning(value):
    return lambda *_, **__: value


def _fill_in_missing_imports():
    if not hasattr(typing, "override"):
        typing.override = typing_extensions.override
    np.product = np.prod  # For Megatron 0.12.
    for package, importers in _UNUSED_IMPORTERS.items():
        if find_spec(package) is None:
            sys.modules.update({importer: MagicMock() for importer in importers})


def _pretend_to_have_a_gpu():
    answers = {
        "current_device": "cpu",
        "get_device_capability": (8, 0),
        "get_device_properties": MagicMock(major=8, minor=0),
        "is_current_stream_capturing": False,
    }
    ignored = "_lazy_call empty_cache manual_seed set_device set_rng_state synchronize"
    for name, answer in (answers | dict.fromkeys(ignored.split())).items():
        setattr(torch.cuda, name, _returning(answer))
    for name in ("Event", "Stream", "current_stream", "default_stream", "stream"):
        setattr(torch.cuda, name, _Idle)
    for name in ("FloatTensor", "IntTensor", "LongTensor"):
        setattr(torch.cuda, name, getattr(torch, name))
    for module in (torch.cuda, torch.cuda.random):
        module.get_rng_state = lambda *_, **__: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _returning(None)
    torch.Tensor.record_stream = _returning(None)
    for owner, name in (
        (torch.Tensor, "cuda"),
        (torch.Tensor, "pin_memory"),
        (torch.nn.Module, "cuda"),
    ):
        setattr(owner, name, lambda self, *_, **__: self)


def _report_cuda_types_to_megatron():
    """Its optimizers sort parameters by names such as torch.cuda.BFloat16Tensor."""
    type_of = torch.Tensor.type

    def patched(tensor, *args, **kwargs):
        answer = type_of(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(answer, str) and caller.startswith("megatron."):
            return answer.replace("torch.", "torch.cuda.")
        return answer

    torch.Tensor.type = patched


def _take_tensors_as_split_sizes():
    """The experts' dispatcher makes numbers of them only while copying them from a GPU."""
    exchange = dist.all_to_all_single

    def patched(output, input, output_split_sizes=None, input_split_sizes=None, **kwargs):
        received, sent = (
            None if sizes is None else list(map(int, sizes))
            for sizes in (output_split_sizes, input_split_sizes)
        )
        return exchange(output, input, received, sent, **kwargs)

    dist.all_to_all_single = patched


def _make_on_cpu(factory, *args, pin_memory=False, **kwargs):
    if "cuda" in str(kwargs.get("device")):
        del kwargs["device"]
    return factory(*args, **kwargs)


def enter_rank():
    """The changes that would break imports, and so wait until a rank runs."""
    # `with torch.device(...)` knows the factories by identity, and remembers them on first use.
    torch.utils._device._device_constructors()
    for name in ("arange", "as_tensor", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(_make_on_cpu, getattr(torch, name)))
    # Megatron spawns the writers of torch_dist, and those would lack this module.
    forking = _returning(multiprocessing.get_context("fork"))
    multiprocessing.get_context = torch.multiprocessing.get_context = forking


os.environ.update(
    CUDA_DEVICE_MAX_CONNECTIONS="1",
    NO_VCS_VERSION="1",
    TORCHDYNAMO_DISABLE="1",
    # `args` is an object, so load only checkpoints that you trust.
    TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1",
)
# Not a filter, since Megatron passes a keyword that Python 3.11 does not know.
warnings.warn = _returning(None)
_fill_in_missing_imports()
_pretend_to_have_a_gpu()
_report_cuda_types_to_megatron()
_take_tensors_as_split_sizes()
